"""From the launches that were read to profiles."""

from glmlaunch.importer.proposals import Choices, Proposal, Proposals, propose, write_profiles

__all__ = ["Choices", "Proposal", "Proposals", "propose", "write_profiles"]
