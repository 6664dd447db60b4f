"""Find llama-server launches in scripts, units, YAML files, router presets and running processes. Nothing is run."""

from glmlaunch.importer.read.found import FoundLaunch, Reading, SecretReference, TableRung
from glmlaunch.importer.read.reader import read_file, read_process, read_text

__all__ = ["FoundLaunch", "Reading", "SecretReference", "TableRung", "read_file", "read_process", "read_text"]
