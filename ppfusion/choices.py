"""`Choice`: a decision that a fit made automatically."""

from typing import NamedTuple


class Choice(NamedTuple):
    """What was chosen, by what margin, and how to override it."""

    subject: str
    """What was decided, such as "shot noise"."""
    value: str
    """The option that won."""
    alternative: str
    """The best option that lost."""
    margin: float | None
    """The winner's lead in nats, or None if the two have no comparable ELBO."""
    argument: str
    """The argument of the fitting function that overrides the choice."""

    @property
    def summary(self) -> str:
        """The choice in one line."""
        margin = "" if self.margin is None else f", by {self.margin:,.0f} nats"
        return f"{self.subject}: {self.value} (over {self.alternative}{margin})"
