"""For each suspect, the command that confirms it and then the cure, in the library's settings."""

from collections.abc import Iterable

from ..preflight.findings import usual_remedy
from .library_settings import settings_of
from .suspects import Suspect

REMEDIES = {
    "no_gpudirect": "Run `lsmod | grep -i peer`. If no peermem module is there, load {peermem} on "
    "the host, or {dma_buf}. If one is, rebuild it for the NIC's driver.{staging}",
    "ucx_gpu": "Run `ucx_info -d | grep -e cuda -e rocm`. If nothing shows, install a UCX built "
    "with CUDA support; else let UCX_TLS include cuda_copy (or rocm_copy).",
    "memlock_limit": "Run `ulimit -l` where the engine runs. Unless it is unlimited, pass "
    "`--ulimit memlock=-1` to Docker, or give the pod IPC_LOCK.",
    "memory_remappable": "Run `env | grep ALLOC_CONF` on both sides. Remove "
    "expandable_segments:True{sleep}.",
    "bar1_too_small": "Compare BAR1 in `nvidia-smi -q -d MEMORY` with the cache. Enable Resizable "
    "BAR in the firmware, or shrink the cache.{staging}",
    "region_limit": "Compare max_mr_size and max_mr in `ibv_devinfo -v` with `rdma resource "
    "show`. Lower {region}, or shrink the cache.",
    "access_flags": "Run `ibv_devinfo -v | grep atomic_cap`. If it is ATOMIC_NONE, use a release "
    "of the library that registers without remote atomics.",
    "gdrcopy": "Run `lsmod | grep gdrdrv` and `gdrcopy_sanity`. Match the library to that driver, "
    "or do without: UCX_TLS=^gdr_copy.",
    "ucx_build": "Run `ucx_info -v`. Use the UCX of NIXL's own wheel, or build a current one with "
    "--enable-mt and put it first in LD_LIBRARY_PATH.",
    "mnnvl": "Compare ClusterUUID in `nvidia-smi -q` on both nodes, and check that nvidia-imex "
    "runs and /dev/nvidia-caps-imex-channels is there. Otherwise set UCX_CUDA_IPC_ENABLE_MNNVL=n "
    "or NCCL_MNNVL_ENABLE=0, or use Mooncake without MC_FORCE_MNNVL.",
    "registration_empty": "Run `kvrail preflight`, which names the cause of a failed registration.",
    "verbs_failure": "Compare `rdma resource show` with max_qp, max_qp_wr and max_cqe in "
    "`ibv_devinfo -v`. Lower {queues}. If the count only ever grows, those of lost peers leak: "
    "upgrade.",
    "depth": "Read max_qp_wr in `ibv_devinfo -v`. Raise {depth} towards it, or post less at once.",
    "provider_mismatch": "Run `ibv_devices`, and compare with `ls /sys/class/infiniband`. Install "
    "the provider that fits the host's driver (ibverbs-providers, or the NIC vendor's).",
    "device_not_passed": "Run `ls -l /dev/infiniband` where the engine runs. Pass `--device "
    "/dev/infiniband` to Docker, or request the RDMA resource in the pod.",
    "no_rdma_device": "Run `ibv_devinfo` on both sides, where the engine runs. If it lists "
    "nothing, load the NIC's driver or give the container an RDMA device.",
    "verbs": "Run `ldconfig -p | grep -e ibverbs -e uct_ib` where the engine runs. Install "
    "rdma-core, and for UCX a build with verbs.",
    "devices": "Run `ibv_devinfo`, and name in {devices} only active devices of one fabric.",
    "no_usable_gid": "Run `show_gids`, and set {gid} to a RoCE v2 entry with the NIC's IP address. "
    "If there is none, give the interface an address, or leave the NIC out of {devices}.",
    "port_down": "Run `rdma link`. Check the cable, the switch and the subnet manager, or leave "
    "the port out of {devices}.",
    "rail_unreachable": "Check that the peer runs, then run `kvrail link` between the nodes. If "
    "only some pairs of NICs reach each other, choose those in {devices}{rails}.",
    "path_mtu": "Compare active_mtu in `ibv_devinfo` on both nodes, and try `ping -M do -s 4200 "
    "PEER`. Lower {mtu}, and set {traffic_class} to the fabric's lossless one.",
    "acs_redirect": "Run `sudo lspci -vvv | grep ACSCtl`. If it shows SrcValid+, turn ACS off in "
    "the firmware or with the `setpci` line of `sudo kvrail preflight`; a VM needs ATS instead.",
    "iommu_translating": "Run `cat /proc/cmdline` on the host. Add `iommu=pt`, and reboot.",
    "remote_access_denied": "Read the peer's log at that time for a restart or a failed "
    "registration, and run `kvrail preflight` there.",
    "completion_failed": "Read both nodes' logs and `dmesg` for the first error. If it is a "
    "KV transfer's, check that the engines have the same model, block size and parallelism.",
    "regions": "Look for a failed registration in both logs: `grep -i regist LOG`.",
    "bridge": "Give this engine both connectors, as docs/from-nixl.md shows.",
    "peer_log": "Give both sides' logs to `kvrail diagnose prefill.log decode.log`: the first "
    "error is usually the peer's.",
    "peer_restarted": "Compare the peer's start time (`ps -o lstart -p PID`) with this engine's. "
    "If it restarted, restart this one too, or give each start its own address.",
    "readded": "Check in the peer's log whether it restarted, and if so restart both engines. "
    "Upgrade NIXL and UCX on both, and report the frames to their maintainers.",
    "advertise": "Run `ss -ltn` on the peer. If it listens on localhost, set {host} there to an "
    "address that this host can reach.",
    "listen": "Run `nc -vz HOST PORT` from here. Check that the peer runs, and that {host} and "
    "{port} there are what the router passes on.",
    "interface": "Run `ip -brief address` on each node. Set {interface} to one that the others "
    "can reach, and open the firewall between them.",
    "segments": "Query the metadata server for the peer's name (`etcdctl get --prefix mooncake`). "
    "Both sides need the same server, and each its own reachable name. Delete "
    "the keys of processes that have died.",
    "incompatible_peer": "Compare `pip list` and the command lines of both engines. Use the same "
    "releases, model, dtype, block size and backend, and a supported pair of TP sizes.",
    "lease_gone": "Look in the decode engine's log for why it did not read. If it only queued, "
    "raise {lease}.",
    "timeout": "Look at the queue lengths in both logs. If they are long, raise {timeout}.",
    "side_port": "Run `ss -ltnp | grep PORT`. Give each engine on the host its own value of "
    "{port}.",
    "side_host": "Run `ip -brief address`, and set {host} to one of those addresses.",
    "own_port": "Run `ss -ltnp | grep PORT`. Stop what is left of an earlier run, or give each "
    "engine on the host its own ports (--port, VLLM_PORT). If nothing holds it, two workers raced "
    "for it: start again.",
    "doorbell": "Count the NIC's users with `rdma resource show ctx`. Run fewer of them (NIXL's "
    "num_threads, queue pairs), or raise PF_LOG_BAR_SIZE with `mlxconfig`.",
    "devx": "Run once with `--privileged`. If that works, pass all of /dev/infiniband and add "
    "IPC_LOCK and NET_RAW.",
    "overrun": "Run `dmesg | grep -i 'cq error'`. Lower {queues}, or post less at once.",
    "driver_log": "Run `dmesg -T | tail` on the host for the driver's reason, and `kvrail "
    "preflight`, which tries host and GPU memory in turn.",
    "hang": "Run `py-spy dump --pid PID` on each rank while it hangs, and read the other ranks' "
    "logs. If they only compile kernels, raise the engine's timeout (SGLang's --watchdog-timeout).",
    "ports": "Run `ss -s`. If TIME-WAIT sockets fill the range, reuse connections, or widen "
    "net.ipv4.ip_local_port_range.",
    "files": "Run `ulimit -n` where the engine runs, and raise it (`--ulimit nofile=1048576`).",
    "ipc": "Compare `readlink /proc/self/ns/{{ipc,pid}}` in the two. Share them (`--ipc=host "
    "--pid=host`), or take shared memory and CUDA IPC out of {transports}.",
    "opened_twice": "Look for another library that maps the same peer's memory, or a mapping "
    "that is cached after the peer freed it. Try UCX_CUDA_IPC_CACHE=n, or a newer driver.",
    "p2p": "Run `nvidia-smi topo -p2p r`, and let each process see the other's GPU. Without peer "
    "access, take it out of {transports} (for NCCL, NCCL_P2P_DISABLE=1).",
    "nvls": "Run `systemctl status nvidia-fabricmanager`, and restart it. NCCL_NVLS_ENABLE=0 "
    "avoids multicast.",
    "ranks": "Compare `nvidia-smi -L` and CUDA_VISIBLE_DEVICES with the ranks on that host.",
    "driver": "Compare the CUDA version in `nvidia-smi` with the build's, and upgrade the driver.",
    "transports": "Run `ucx_info -d` on both sides. Give {transports} and {devices} a transport "
    "that both have, with cuda_copy for GPU memory.",
    "plugin": "Run `ldd` on the plugin's libplugin_*.so. Point NIXL_PLUGIN_DIR at its folder and "
    "LD_LIBRARY_PATH at its libraries, or install NIXL's wheel again.",
    "missing_dependency": "Run `pip list` and `ldconfig -p` where the engine runs. Install what "
    "is named, for this CUDA release, or add it to LD_LIBRARY_PATH.",
    "debug": "Run again with {debug}, and give that log with its stderr. `kvrail preflight` checks "
    "the node.",
    "transfer_broken": "Give both sides' logs, with stderr and {debug}, to `kvrail diagnose`. "
    "`kvrail link` tests the pair.",
    "tcp_fallback": "Run `ibv_devinfo` where the engine runs. If it lists active ports, check that "
    "{devices} and {transports} allow them; else give the container an RDMA device.",
    "same_host": "Let UCX_TLS include cuda_ipc, and each engine see the other's GPU. Without "
    "NVLink, set UCX_CUDA_IPC_ENABLE_GET_ZCOPY=on. UCX_PROTO_INFO=y shows the result.",
    "nic_skipped": "If it should carry KV, `kvrail preflight` says what it lacks. Otherwise leave "
    "it out of {devices}.",
    "distant_nic": "Run `nvidia-smi topo -m`, and name each GPU's nearest NIC in {devices}.",
    "validate": "Reject such requests at the gateway, and upgrade the engine: it should fail only "
    "the request. The KV connector and the network play no part in this.",
    "wheel": "Compare `python -c 'import torch; print(torch.version.cuda)'` with `pip list | grep "
    "-e cu12 -e cu13`. Install the build for that CUDA release and this GPU, and remove the other.",
    "releases": "Run `pip check` and `pip list`, and `ldd` on a shared object that is named. "
    "Install the releases that the engine pins, and take older copies off LD_LIBRARY_PATH.",
    "libfabric": "Run `fi_info -p efa -c FI_HMEM` where the engine runs. If it lists nothing, "
    "install the current libfabric of the NIC's vendor, with CUDA support, and put it first in "
    "LD_LIBRARY_PATH.",
    "old_libfabric": "Run `fi_info --version`, and install the current libfabric of the NIC's "
    "vendor, with CUDA support. On EFA, FI_EFA_SET_CUDA_SYNC_MEMOPS=0 may do until then.",
    "port_number": "Compare the library's port and {pkey} with `ibv_devinfo` and `ls "
    "/sys/class/infiniband/*/ports/*/pkeys`. If both exist, upgrade the library: this NIC's driver "
    "refuses how it sets a queue pair up.",
    "foreign_slots": "Run `show_gids` in the pod. Upgrade NCCL, or set {gid} to the pod's own RoCE "
    "v2 entry, which differs from pod to pod.",
    "firmware": "Run `dmesg | grep mlx5_cmd`, and read fw_ver in `ibv_devinfo`. Update the "
    "firmware and the driver together. UCX can do without DevX: UCX_IB_MLX5_DEVX=no.",
    "instructions": "Compare the flags in `lscpu` with the build machine's, and build the library "
    "for this CPU.",
    "ucx_setting": "Run `env | grep ^UCX_`. `ucx_info -f` lists each variable's values.",
    "refused": "Start without the connector to confirm it. Change what the message names, or "
    "upgrade the engine and the connector to releases that support this model's cache.",
    "hybrid": "Look for `Turning off hybrid kv cache manager` in the log. A hybrid model needs a "
    "connector that supports it, and --no-disable-hybrid-kv-cache-manager; others can pass "
    "--disable-hybrid-kv-cache-manager.",
    "leak": "Look above for aborted requests and failed transfers: `grep -i -e abort -e 'transfer "
    "failed' LOG`. Upgrade the engine, or report it with those lines.",
    "late_transfer": "Look for that request's abort or failed load in the log. It is a bug of the "
    "engine or the connector: upgrade both, and until then raise the clients' timeouts.",
    "gpu_memory": "Look in `nvidia-smi` for other processes. Lower --gpu-memory-utilization "
    "(SGLang's --mem-fraction-static) or the batch's size, which leaves room for activations and "
    "for NCCL's and the connector's buffers.",
    "retracted": "Watch the token usage in the log. Admit fewer requests (--max-running-requests), "
    "or on a decode engine raise --num-reserved-decode-tokens. On a prefill engine, a high "
    "#transferring-req means that KV which waits for its peer fills the cache.",
    "pool": "Compare the buffer's or the segment's size in the connector's settings with the KV in "
    "flight. Enlarge it, or admit fewer requests.",
    "visible": "Run `nvidia-smi -L` in each process's container. Let each see all of the node's "
    "GPUs and pick its own, or take CUDA IPC out of {transports} (for NCCL, NCCL_P2P_DISABLE=1).",
    "cumem": "Run again with NCCL_CUMEM_HOST_ENABLE=0. If that works, keep it or upgrade NCCL and "
    "the driver. In Docker, `--cap-add SYS_NICE` may be enough.",
    "context": "Look for a call to the library before `torch.cuda.set_device`, from another "
    "thread, or after CUDA's shutdown. Set the device there first, or upgrade UCX, which then does "
    "so itself.",
    "kernel": "Run again with CUDA_LAUNCH_BLOCKING=1 and --enforce-eager, which names the kernel. "
    "If it fails without the connector too, report it to the engine's maintainers.",
    "hardware": "Run `dmesg -T | grep -i xid` and `nvidia-smi -q -d ECC`. Drain the node, and "
    "reset or replace that GPU.",
    "exiting": "Read the lines above for why the process was stopping. If it was told to, this is "
    "harmless.",
    "threads": "Compare `cat /sys/fs/cgroup/pids.max` and `ulimit -u` with `ps -eL | wc -l`, and "
    "raise the limit.",
    "topology": "Run `ls /sys/class/pci_bus` and `echo $NCCL_TOPO_FILE` where the engine runs. "
    "Mount /sys, and give a file that fits this machine, or none. Recent releases cope with "
    "virtual machines.",
    "ibgda": "Run `grep -e RegistryDwords -e StreamMemOPs /proc/driver/nvidia/params`. Load the "
    "driver with PeerMappingOverride=1 and NVreg_EnableStreamMemOPs=1, or install GDRCopy. A "
    "container may need --privileged.",
    "not_mlx5": "Run `ls -l /sys/class/infiniband/*/device/driver`. If that is mlx5_core, install "
    "ibverbs-providers and a current NVSHMEM. Otherwise use the NIC vendor's build of it, or an "
    "all-to-all backend that needs no IBGDA.",
    "one_nic": "Run `rdma link`, and `kvrail link` between the nodes. Check that NIC's cable and "
    "switch port, or leave it out of {devices}.",
    "expert_buffer": "Compare the largest batch, CUDA graphs' included, with DeepEP's limit "
    "(SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK). Raise it, with NVSHMEM_QP_DEPTH above twice "
    "that, or lower the batch.",
    "expert_queues": "Compare num_qps_per_rank of the engine's DeepEP buffer with the condition. "
    "Install the DeepEP release that the engine pins, or give it fewer SMs.",
    "compiling": "Compare the times of those lines with the timeout's. Compile before serving "
    "(`python -m sglang.compile_deep_gemm`), and keep the kernel cache between starts.",
    "session": "Find the first failure: `grep -B20 -m1 'Session .* failed' LOG`. Cure that, then "
    "restart the decode engine, which gives it a new session.",
    "grh": "Run `ibv_devinfo -v | grep -e flags -e GID`. A virtual function, or a peer on another "
    "subnet, needs global routing: set {gid}, or upgrade the library.",
    "networks": "Run `grep 'Using network' LOG` for the ranks on sockets, and `ibv_devinfo` where "
    "they run. Give them an active RDMA port, or set NCCL_IB_DISABLE=1 on every rank.",
    "inline": "Try one small request. If that fails too, the queue is not full: this NIC's "
    "provider has tighter limits. Upgrade the library, and report it with the NIC's name.",
    "nvlink_pool": "Run `grep -i -e HCAs -e nvlink LOG`: Mooncake takes NVLink when it finds no "
    "NIC, or with MC_FORCE_MNNVL. Give it an RDMA device, or allocate the cache for NVLink "
    "(SGLANG_MOONCAKE_CUSTOM_MEM_POOL; vLLM's cumem allocator).",
    "dma_buf": "Run `uname -r` and `ofed_info -s`: dma-buf needs Linux 5.12 and a driver to match. "
    "Upgrade, or load nvidia_peermem and set {peer_memory}.",
    "efa": "Run `fi_info -p efa`. If it lists the device, {efa}.",
    "security_group": "Run `fi_pingpong -p efa` between the nodes. Put both in one zone, and in a "
    "security group that allows all traffic to and from itself.",
    "link_layers": "Run `ibv_devinfo | grep -e hca_id -e link_layer` on each node, and name in "
    "{devices} only devices of one fabric.",
    "pkey": "Compare `grep -rv 0x0000 /sys/class/infiniband/*/ports/*/pkeys` on both nodes, and "
    "set {pkey} to a partition that both have.",
    "subnets": "Run `show_gids` on both nodes, and ping between the addresses. If they are routed, "
    "set UCX_IB_ROCE_REACHABILITY_MODE=all; else name NICs of one fabric in {devices}.",
    "local": "Run `ucx_info -d | grep Transport` on both sides. Let {transports} and {devices} "
    "allow rc or tcp, and give the container its RDMA device.",
    "peer_failure": "Run `env | grep UCX_`. Add rc or tcp to {transports}: shared memory and CUDA "
    "IPC cannot stand alone.",
    "congestion": "Watch `ethtool -S DEV | grep -e discard -e pause` under load. Set "
    "{traffic_class} to the fabric's lossless one, and raise {retry}.",
    "resolve": "Run `getent hosts NAME` where the engine runs. Add the name to DNS or /etc/hosts, "
    "or set {host} to an IP address.",
    "ip_family": "Compare the address with `ip -brief address`. Use one family for {host} and "
    "{ip_family} on both sides. IPv6 needs brackets in a URL, and a release that supports it.",
    "proxy": "Run `env | grep -i _proxy` where the engine runs. Unset those, or add the peers to "
    "no_proxy.",
    "service": "Run `nc -vz HOST PORT` from here. Start etcd, Redis, NATS with JetStream or "
    "Mooncake's master before the engine, on an address that it can reach, and check whether it "
    "needs TLS.",
    "stranger": "Run `ss -tnp | grep PORT` to see who connects. Keep probes and other jobs off "
    "that port, and check the port that the router passes on.",
    "same_nccl": "Compare `env | grep NCCL_` and the `NCCL version` line on every node, and make "
    "them the same. Every rank must make the same calls, with the same sizes.",
    "router": "Check in the router's log that it handled this request. Send requests through it, "
    "on a path that it knows, and set it to this connector's protocol.",
    "connector_bug": "Read what became of that request: `grep REQUEST_ID LOG`. Aborts, preemption "
    "and failed loads are the usual triggers. Upgrade, or report the traceback.",
    "socket_copy": "Look in the log for why TCP is in use. Give the library an RDMA device, or use "
    "a build of it with CUDA support, which copies through host memory.",
    "connector": "Compare kv_connector and kv_role in --kv-transfer-config with `pip list`. "
    "Another package's connector needs that package, and may need kv_connector_module_path.",
    "no_cache": "Look in `nvidia-smi` for other processes, and stop them. If there are none, raise "
    "--mem-fraction-static, or spread the model over more GPUs.",
    "gpu_call": "Run again with CUDA_LAUNCH_BLOCKING=1, which names the call, and without the "
    "connector. Suspect the GPU only if `dmesg | grep Xid` shows an error at that time.",
    "capturing": "Run again with --enforce-eager. If that works, a connector's or a library's "
    "hook waits for the GPU inside a graph: use piecewise graphs, or upgrade it.",
    "other_node": "Compare the ranks on each node with DeepEP's group of eight. Across NVLink "
    "between nodes it needs a release with fabric handles, and use_fabric.",
    "other_gpu": "Compare the GPUs that the backend was given with `nvidia-smi -L` and this "
    "rank's. Name each rank's GPU in its settings, or use the UCX backend.",
    "datagrams": "Run `ibv_ud_pingpong` on that NIC. If it fails too, take ud out of {transports}, "
    "and add tcp, over which UCX then sets its connections up.",
    "data_port": "Run `ss -ltnp`. Mooncake's TCP transport may listen one above its RPC port: "
    "leave a gap between the ports of two clients, or let it pick them.",
    "metadata_plugin": "Compare the metadata server's scheme with the build's options. Use "
    "P2PHANDSHAKE or http://, or a build with USE_ETCD or USE_REDIS.",
    "overlap": "Look for layers that share a buffer, or a second registration: `grep -i regist "
    "LOG`. Register each allocation once, or use the Mooncake release that the engine pins.",
    "host_memory": "Compare `free -g` and the container's limit with the host buffers of all "
    "ranks. Shrink the connector's or the offloading cache's, or raise the limit.",
    "shared_gpu": "Look in `nvidia-smi` for other processes. Give each engine its own GPUs, start "
    "them one after another, or pass --kv-cache-memory-bytes.",
    "sizes": "Compare the parallel sizes with the model's heads and with `nvidia-smi -L` on each "
    "node, and change the one that the message names.",
    "arguments": "Compare the command with this release's `--help`. Put JSON in single quotes, so "
    "that the shell keeps its double ones.",
    "forked": "Set VLLM_WORKER_MULTIPROC_METHOD=spawn, or import the connector's library only in "
    "the workers.",
    "disk": "Run `df -h` and `ls -ld` on that path where the engine runs. Free some space, or "
    "point HOME and VLLM_CACHE_ROOT at a volume that it may write.",
    "setting": "Find the setting that the message, or the line after it, names in the command "
    "line, the environment or the connector's file. Give it a value that the message allows.",
    "model": "Run `ls MODEL/config.json` where the engine runs. Mend the path or mount its volume; "
    "for the hub, check the name and HF_TOKEN.",
    "long_path": "Point TMPDIR and VLLM_RPC_BASE_PATH at a short path, such as /tmp.",
    "storage": "Run `gdscheck -p`. Use a file system that it lists as supported, or allow the "
    "compatibility mode in /etc/cufile.json.",
    "seed": "Give every engine the same PYTHONHASHSEED.",
    "block_counts": "Compare the two engines' block sizes and speculative settings, as a drafter "
    "takes a block more. Make them the same, and upgrade the engine.",
    "no_workers": "Run `curl HOST:PORT/health` for each engine, and give their logs to `kvrail "
    "diagnose`. If they were only overloaded, raise the router's failure threshold.",
    "other_user": "Compare `id` and `readlink /proc/self/ns/user` in the two. Make them the same, "
    "or set UCX_POSIX_USE_PROC_LINK=n.",
    "aborted": "Give both sides' logs to `kvrail diagnose prefill.log decode.log`, for why the KV "
    "was late. If it only queued, raise the client's and the router's timeouts.",
}


def remedy_for(suspect: Suspect, library: str | None, others: Iterable[str]) -> str:
    """`others` are the other libraries that the log shows."""
    template = REMEDIES.get(suspect.key)
    if template is None:
        return usual_remedy(suspect.code)
    return template.format_map(settings_of(library, others))
