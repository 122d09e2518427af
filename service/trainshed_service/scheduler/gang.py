"""Starts an attempt's ranks on their devices."""

from trainshed_core.config.uploads import replace_uploads
from trainshed_core.launch import DeviceInfo, FencePolicy, Folders, Launch
from trainshed_core.protocol import AttemptSpec, Rendezvous
from trainshed_service.scheduler.context import together
from trainshed_service.scheduler.inputs import Start
from trainshed_service.scheduler.outputs import MAX_BACKLOG
from trainshed_service.scheduler.pool import Device, hosts_of
from trainshed_service.store.attempts import Claim


async def start_ranks(
    claim: Claim, devices: list[Device], infos: list[DeviceInfo], start: Start, policy: FencePolicy
) -> None:
    """`policy` applies unless the claim is trusted."""
    spans_nodes = len(hosts_of(devices)) > 1
    rendezvous = await devices[0].actor.listen.remote() if spans_nodes else None
    secrets = claim.config["environment"]["secrets"]

    async def start_rank(rank: int, device: Device) -> None:
        launch = _launch(claim, rank, devices, infos, start, rendezvous, policy)
        device.pid = await device.actor.start.remote(launch, secrets)

    await together(*(start_rank(rank, device) for rank, device in enumerate(devices)))


def _launch(
    claim: Claim,
    rank: int,
    devices: list[Device],
    infos: list[DeviceInfo],
    start: Start,
    rendezvous: Rendezvous | None,
    policy: FencePolicy,
) -> Launch:
    info, member = infos[rank], claim.member
    folders = Folders(info.node_dir, info.host_id, claim.job_id, claim.attempt, member)
    hosts = [host.node for host in hosts_of(devices)]
    neighbours = [other for other, d in enumerate(devices) if d.node == devices[rank].node]
    # NCCL wants each rank to see all of its node's GPUs in the gang. A CPU rank sees none.
    gpus = [gpu for other in neighbours if (gpu := infos[other].gpu) is not None]
    variables = claim.config["environment"]["vars"] | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    spec = AttemptSpec(
        job_id=claim.job_id,
        attempt=claim.attempt,
        config=replace_uploads(claim.config, lambda _, sha256: folders / start.uploads[sha256]),
        rank=rank,
        world_size=len(devices),
        device=f"cuda:{neighbours.index(rank)}" if gpus else "cpu",
        work_dir=folders / Folders.WORK,
        artifact_dir=folders / Folders.ARTIFACTS,
        cache_dir=folders.cache,
        rendezvous=rendezvous,
        resume_from=folders / Folders.RESUME if start.resumes else None,
        init_from=folders / Folders.INIT if start.has_init else None,
        scale_changes=[change for change in start.scale_changes if change.at],
        nodes=[hosts.index(device.node) for device in devices],
        max_backlog=MAX_BACKLOG,
        run_spans=claim.run_spans,
    )
    waiting = [change for change in start.scale_changes if not change.at]
    return Launch(
        spec, variables, [*waiting[-1:]] if rank == 0 else [], policy=policy if member else None
    )
