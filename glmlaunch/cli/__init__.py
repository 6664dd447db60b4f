"""The command line. Only this package prints or exits."""

import gc
import os

# The imports that follow make many objects and little garbage. At its default the collector takes a tenth of `serve`.
gc.set_threshold(200_000)
# To look for plugins, pydantic reads the metadata of every installed package. One that it found would see the keys.
os.environ["PYDANTIC_DISABLE_PLUGINS"] = "1"
