"""The whole cycle on a generated model. It needs the `demo` extra."""
