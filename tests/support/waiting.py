import time


def eventually(condition, seconds=20):
    """The first true value of `condition()`, or its last false one."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return value
