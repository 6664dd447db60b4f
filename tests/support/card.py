"""A profile on an emulated card that others can partly hold."""

from tests.support import builds

CARD_MIB = 64
LARGE, SMALL = "8192/0/f16+none", "256/0/f16+none"


class SharedCard:
    """The box's profile uses LARGE, and falls back on SMALL."""

    def __init__(self, box, model, more_args="", more_variables=""):
        self.file = box.path / "taken"
        self.leave(CARD_MIB)
        variables = (
            f'[env]\nGGML_BACKEND_PATH = "{builds.emulated_gpu()}"\n'
            f'GGML_EMULATED_GPUS = "G:Card:{CARD_MIB}"\nGGML_EMULATED_TAKEN = "{self.file}"\n{more_variables}'
        )
        box.profile(
            builds.NEW_SERVER,
            model,
            top=f'fallback = ["{SMALL}"]',
            args=f"-b = 64\n-ngl = 99\n{more_args}",
            tables=variables,
        )
        self.large_mib, self.small_mib = (row["vram_mib"] for row in box.probe(LARGE, SMALL))
        box.run("use", LARGE)

    def leave(self, free_mib):
        self.file.write_text(str(CARD_MIB - free_mib))
