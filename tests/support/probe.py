"""A vLLM worker extension that saves cache blocks by plain indexing, and the comparison of them."""

import json
import os
import time
from pathlib import Path

import torch


class Probe:
    def save_blocks(self, arguments):
        folder, blocks = json.loads(arguments)
        _save(self, folder, blocks)

    def save_next_load(self, arguments):
        """Before the request runs, as it would then advance a recurrent state."""
        from kvrail.transfer.loader import Loader

        (folder,) = json.loads(arguments)
        start = Loader.start

        def start_and_watch(loader, load):
            Loader.start = start
            start(loader, load)
            while loader.poll() or not loader._outcomes:
                time.sleep(0.001)
            _save(self, folder, [(blocks.ids, blocks.first) for blocks in load.blocks])

        Loader.start = start_and_watch

    def hold_last_chunk(self, arguments):
        """Keep the step that would bring a prefill to `tokens` from running until `file` exists."""
        tokens, file = json.loads(arguments)
        execute, seen = self.model_runner.execute_model, 0

        def hold_and_execute(step, *more, **named):
            nonlocal seen
            seen += step.total_num_scheduled_tokens
            if seen >= tokens:
                self.model_runner.execute_model = execute
                while not os.path.exists(file):
                    time.sleep(0.01)
            return execute(step, *more, **named)

        self.model_runner.execute_model = hold_and_execute

    def hold_last_layer(self, arguments):
        """Keep the next step that readers follow from ending until `file` exists."""
        from kvrail.connector.worker import WorkerHalf

        (file,) = json.loads(arguments)
        forward_done = WorkerHalf.forward_done

        def hold(worker):
            while worker._followed and not os.path.exists(file):
                WorkerHalf.forward_done = forward_done
                time.sleep(0.01)
            forward_done(worker)

        WorkerHalf.forward_done = hold

    def count_steps(self, _):
        """Empty ones included. Counting begins with the first call."""
        if not hasattr(self, "steps"):
            execute, self.steps = self.model_runner.execute_model, 0

            def count(*arguments, **named):
                self.steps += 1
                return execute(*arguments, **named)

            self.model_runner.execute_model = count
        return self.steps

    def list_peers(self, _):
        """The transport to each."""
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        return [peer["transport"] for peer in get_kv_transfer_group()._worker._status()["peers"]]

    def describe_memory(self, _):
        """What the hardware checks say of the real cache."""
        from kvrail.device import gpudirect
        from kvrail.device.eligibility import ineligibility_reasons

        tensor = next(iter(self.model_runner.kv_caches_by_layer.values()))
        storage = tensor.untyped_storage()
        pages = storage.nbytes() // 4096 * 4096
        os.close(gpudirect.export_dma_buf(tensor.device, storage.data_ptr(), pages))
        return {
            "reasons": [str(reason) for reason in ineligibility_reasons(tensor)],
            "contiguous": tensor.is_contiguous(),
            "virtual": gpudirect.is_virtual_memory(tensor.device, storage.data_ptr()),
            "dma_buf_bytes": pages,
        }


def _save(worker, folder, blocks):
    from vllm.distributed.parallel_state import get_tp_group

    modules = worker.vllm_config.compilation_config.static_forward_context
    config = worker.model_runner.kv_cache_config
    saved = {}
    for group, (ids, first) in zip(config.kv_cache_groups, blocks, strict=True):
        for name in group.kv_cache_specs:
            cache = modules[name].kv_cache
            if isinstance(cache, tuple):
                saved[name] = None, [state[ids[0]].cpu().clone() for state in cache]
                continue
            if cache.dim() == 3:  # MLA binds its one head without that dimension.
                cache = cache[:, None]
            pages = cache.view(torch.uint8).unflatten(0, (config.num_blocks, -1))[ids]
            by_token = pages.flatten(0, 1).transpose(0, 1).flatten(1, 2)
            saved[name] = first * group.block_size, by_token.cpu()
    Path(folder).mkdir(exist_ok=True)
    torch.save(saved, Path(folder, f"{get_tp_group().rank_in_group}-{worker.rank}.pt"))


def _load(folder):
    by_layer = {}
    for file in sorted(Path(folder).iterdir()):
        for name, saved in torch.load(file).items():
            by_layer.setdefault(name, []).append(saved)
    return by_layer


def _distinct_heads(shards):
    """The ranks' heads side by side, less those of a rank that repeats the one before it."""
    kept = [s for n, s in enumerate(shards) if not (n and torch.equal(s, shards[n - 1]))]
    return torch.cat(kept)


def assert_same_kv(prefill_folder, decode_folder, tokens):
    theirs, ours = _load(prefill_folder), _load(decode_folder)
    assert ours.keys() == theirs.keys()
    for name in ours:
        (their_start, _), (our_start, _) = theirs[name][0], ours[name][0]
        if our_start is None:
            sides = [[states for _, states in side[name]] for side in (theirs, ours)]
            expected, got = (torch.cat([states[1] for states in side]) for side in sides)
            # However the convolution's channels are spread over ranks, they hold the same values.
            values = [torch.cat([states[0] for states in side]).unique() for side in sides]
            assert torch.equal(*values), name
        else:
            expected, got = (_distinct_heads([kv for _, kv in s[name]]) for s in (theirs, ours))
            # Larger blocks may begin before the other side's window.
            start = max(our_start, their_start)
            assert not got[:, : start - our_start].any(), name
            expected = expected[:, start - their_start : tokens - their_start]
            got = got[:, start - our_start : tokens - our_start]
        assert got.any(), name
        assert torch.equal(expected, got), name
