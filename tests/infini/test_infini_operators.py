"""The checks that CI runs on the test plugin, here on the real libraries."""

from test_device_extremes import *  # noqa: F403
from test_device_layers import *  # noqa: F403
from test_device_operators import *  # noqa: F403
