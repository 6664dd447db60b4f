"""Write the unit templates in systemd/ from the generator. A test fails when they differ from it."""

from pathlib import Path

from glmlaunch.service.unitfile import template

for scope in ("system", "user"):
    path = Path(__file__).resolve().parent.parent / "systemd" / scope / "glmlaunch@.service"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(template(user=scope == "user"))
