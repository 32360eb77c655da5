"""A seeded simulation of several prefill and decode engines, in virtual time.

The production code that it drives: PrefillSide, Issuer and LeaseTable; tickets; DecodeSide and
ClaimTable; Loader, Reading, Express and the board. What stands in for the rest: vLLM's scheduler
and block pool, the sockets, the GPU, and the threads of ClaimKeeper and Source.

    python -m tests.simulation --requests 1000000
    python -m tests.simulation --seed 17
"""
