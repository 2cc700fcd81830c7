"""Failures that a user can act on."""


class UserError(Exception):
    """Its message names the cause and the remedy, and is shown without a traceback."""


class ExpertsUnavailable(Exception):
    """An expert worker died or missed its deadline. The step is void, and safe to retry."""


class ExpertsLoading(ExpertsUnavailable):
    """Their replacement has got further than ever before, so it is worth waiting for."""


class Unreadable(UserError):
    """An expert on the disk could not be read. Retrying is of no use."""
