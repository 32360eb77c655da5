"""The `vllm.general_plugins` entry point, which saves users the module path."""

from contextlib import suppress

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory


def register() -> None:
    # vLLM may load its plugins more than once in a process, and refuses a name that it has.
    with suppress(ValueError):
        KVConnectorFactory.register_connector(
            "KVRailConnector", "kvrail.connector", "KVRailConnector"
        )
