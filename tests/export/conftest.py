from tests.support.named_home import box, measured, probed_once, running  # noqa: F401
