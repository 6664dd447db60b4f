"""The command line. Only this package prints or exits."""

import gc

# The imports that follow make many objects and little garbage. At its default the collector takes a tenth of `serve`.
gc.set_threshold(200_000)
