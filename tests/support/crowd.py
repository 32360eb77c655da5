import select


def still_open(connections):
    """How many of them the other end has not hung up on."""
    poller = select.poll()
    for connection in connections:
        poller.register(connection, select.POLLRDHUP)
    return len(connections) - len(poller.poll(0))
