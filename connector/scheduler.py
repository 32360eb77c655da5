"""The connector in the scheduler's process: its two sides, and the sockets that they need."""

import logging
import os
from contextlib import ExitStack
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from ..core.address import candidate_ports
from ..core.errors import as_kvrail_error
from ..core.log import Throttle, logger
from ..core.settings import Settings
from ..core.tally import Tally
from ..handshake import directory
from ..handshake.issuer import Issuer
from ..handshake.keeper import ClaimKeeper
from ..handshake.messages import AskStatus, Status
from ..handshake.secret import Secret
from ..handshake.server import ControlServer
from . import deployment
from .decode import DecodeSide
from .metrics import Reporter
from .prefill import PrefillSide
from .profile import Profile
from .requests import flag
from .step import StepWork


class SchedulerHalf:
    def __init__(self, config: VllmConfig, settings: Settings, profile: Profile) -> None:
        self._config, self._settings, self._profile = config, settings, profile
        self._drafts = config.speculative_config is not None
        # Data-parallel ranks may step together, so none is ever idle by itself.
        self._alone = config.parallel_config.data_parallel_size == 1
        self._running: set[str] = set()
        self._tally, self._throttle = Tally(), Throttle()
        self.reporter = Reporter(self._tally)
        self.issuer = Issuer(settings)
        secret, hosts = Secret.load(), deployment.hosts(settings)
        with ExitStack() as resources:
            if profile.produces and settings.transport in ("auto", "cuda_ipc"):
                self.issuer.open_board(resources)
            self._keeper = ClaimKeeper(secret, settings)
            resources.callback(self._keeper.close)
            handlers = {**self.issuer.handlers, AskStatus: lambda *_: Status(self._status())}
            ports = candidate_ports(settings, settings.port)
            server = ControlServer(secret, hosts, ports, handlers)
            resources.callback(server.close)
            if entry := directory.enrol(server.address):
                resources.callback(entry.unlink, missing_ok=True)
            self._resources = resources.pop_all()
        self._address, self.issuer.nudge = server.address, server.nudge_callers
        self.prefill = PrefillSide(
            settings, profile, secret, self.issuer, server.address, self._tally
        )
        self.decode = DecodeSide(profile, secret, self._keeper, self._tally)
        logger.info("kvrail listens on %s, with %r", server.address, secret)

    def admit(self, request: Request) -> None:
        if not isinstance(request.kv_transfer_params, dict):
            # vLLM itself would trip over anything else, straight after this hook.
            request.kv_transfer_params = None
        elif flag(request, "do_remote_prefill"):
            self.decode.admit(request)
        elif flag(request, "do_remote_decode"):
            self._hand_off(request)

    def step(self, output: SchedulerOutput) -> StepWork:
        scheduled, blocks = output.num_scheduled_tokens, output.kv_connector_block_state
        if blocks:
            self.prefill.step(scheduled, blocks.resolve_block_ids)
        loads, refusals = self.decode.take_work()
        settle = self._drafts and self.prefill.involves(scheduled)
        self._running -= output.finished_req_ids
        for request in output.scheduled_new_reqs:
            self._running.add(request.req_id)
        idle = self._alone and not self._running
        return StepWork(loads, refusals, self.prefill.take_frees(), settle, idle)

    def close(self) -> None:
        self._resources.close()

    def _hand_off(self, request: Request) -> None:
        gives_nothing = f"kvrail hands nothing over for request {request.request_id}"
        if not self._profile.produces:
            text = f"{gives_nothing}: this engine is a kv_consumer"
            self._throttle.log(logging.WARNING, "role", text)
            return
        try:
            self.prefill.admit(request)
        except Exception as error:
            failure = as_kvrail_error(error)
            self._tally.note_failure(failure, request.request_id)
            self._throttle.log(logging.ERROR, "admit", f"{gives_nothing}: {failure}", error)

    def _status(self) -> dict[str, Any]:
        transfer = self._config.kv_transfer_config
        return {
            "address": str(self._address),
            "pid": os.getpid(),
            "model": self._config.model_config.model,
            "role": transfer and transfer.kv_role,
            "overlap": self._settings.overlap,
            "rank_addresses": [str(rank.address) for rank in self.issuer.ranks],
            "pinned_blocks": self.prefill.pinned_blocks,
            "leases": self.issuer.status(),
            "claims": self._keeper.status(),
            **self._tally.snapshot(),
        }
