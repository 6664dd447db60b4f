"""From the launches that were read to profiles."""

from glmlaunch.convert.importing.plan import Choices, Plan, Proposal, make_plan, write_profiles

__all__ = ["Choices", "Plan", "Proposal", "make_plan", "write_profiles"]
