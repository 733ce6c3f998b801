"""The option `shape` in `Fit.model_options`, which links the options to the fit that chose them."""

from typing import Any


class FittedShape(tuple[int, ...]):
    """The shape of the data that a stock program saw.

    The other options are stated for those standardized data. `ppf.fit` reads `fit` to give a copy
    of the program the same data, while the options stay valid arguments of the program itself.
    """

    fit: Any = None
