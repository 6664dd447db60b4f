from glmlaunch.engine.mtp import mtp_problem

__all__ = ["mtp_problem"]
