"""In place of the other tests' set-up, which imports the product. See `make gpu-compile`."""

from tests.gpu import h100

h100.install()
