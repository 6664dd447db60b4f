import shutil

import pytest

from tests.support.box import Box


@pytest.fixture(scope="session")
def measurements(tmp_path_factory, new_server, tiny_glm):
    box = Box(tmp_path_factory.mktemp("measured"))
    box.profile(new_server, tiny_glm)
    box.probe("512/2/q8_0", "1024/4/f16+none")
    box.close()
    return box.home / "measurements"


@pytest.fixture
def measured(box, measurements, new_server, tiny_glm):
    """tiny-glm on the newer build, with passes of 512/2/q8_0+none, 512/2/q8_0+mtp and 1024/4/f16+none."""
    box.profile(new_server, tiny_glm)
    shutil.copytree(measurements, box.home / "measurements")
    return box
