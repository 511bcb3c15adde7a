"""A strict functional interpreter for the kernels' PTX, so that they run in the tests with no GPU."""
