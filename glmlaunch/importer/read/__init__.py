"""Find llama-server launches in scripts, units, YAML files, router presets and running processes. Nothing is run."""

from glmlaunch.importer.read.found import FoundLaunch, Note, Reading, SecretReference, TableRung
from glmlaunch.importer.read.reader import read_file, read_process, read_text

__all__ = [
    "FoundLaunch",
    "Note",
    "Reading",
    "SecretReference",
    "TableRung",
    "read_file",
    "read_process",
    "read_text",
]
