"""Write the unit templates in systemd/ from the generator. A test fails when they differ from it."""

from pathlib import Path

from glmlaunch.service.unit.unitfile import templates

for scope in ("system", "user"):
    folder = Path(__file__).resolve().parent.parent / "systemd" / scope
    for name, text in templates(user=scope == "user").items():
        (folder / name).write_text(text)
