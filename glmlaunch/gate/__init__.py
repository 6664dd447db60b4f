"""Pure decisions: which record decides, how two setups differ, and which rung is faster."""
