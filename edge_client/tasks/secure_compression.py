"""Compresses a device's update for a secure sum, as its cohort specifies and its job allows."""

import numpy as np
from msgspec.structs import replace

from edge_client.protocol.work_items import WorkItem, pack_algorithm_state
from edge_client.residual import store_residual, take_residual
from edge_client.tasks.job_context import JobContext
from fedge import _core
from fedge.privacy import noise
from fedge.privacy.secure_aggregation import encoding
from fedge.privacy.secure_aggregation.client import CohortMember
from fedge.privacy.secure_aggregation.encoding import Addend
from fedge.privacy.secure_aggregation.sketch import LowRankSketch
from fedge.seeds import derive_seed
from fedge.storage import pack_arrays, unpack_arrays


def compress_addend(
    job_context: JobContext, member: CohortMember, addend: Addend, work: WorkItem
) -> tuple[Addend, bytes]:
    """Return `addend` with the parameters to mask, and the algorithm state that goes with it, if it changes.

    Raise ValueError if the cohort of `member` specifies a compression that the job does not allow.
    """
    cohort = member.cohort
    privacy = member.privacy
    if not cohort:
        return addend, b""  # The request is out of order, which masking reports.
    parameters = np.frombuffer(addend.parameters, np.float32)
    if (cohort.sample_count or cohort.bases_digest) and job_context.job_config.codec == "none":
        raise ValueError('the cohort compresses updates, but the job has codec = "none"')
    if cohort.bases_digest and (privacy.unit or not _allows_residual(job_context)):
        raise ValueError("the cohort's sketch needs a residual, which the job or the policy does not allow")
    if cohort.sample_count:
        if not privacy.noise_covers_sum or cohort.sample_count > len(parameters):
            raise ValueError(f"this job does not allow a projection onto {cohort.sample_count} values")
        projection = encoding.build_projection(cohort, privacy, member.task_digest, len(parameters))
        # The guarantee rests on this clip, so it holds for any projection.
        samples = noise.clip_update(projection.project(parameters), privacy.clip)
        return replace(addend, parameters=samples.tobytes()), b""

    state = unpack_arrays(work.algorithm_state)
    old_residual = take_residual(state)  # The addend includes it.
    if not cohort.bases_digest:
        return addend, b"" if old_residual is None else pack_algorithm_state(state, work.algorithm_state)
    bases = work.blobs.get("bases", b"")
    if _core.compute_digest(bases) != cohort.bases_digest:
        raise ValueError("the bases differ from those that the cohort names")
    weight = np.float32(addend.weight)
    progress = parameters if old_residual is None else parameters - weight * old_residual
    sketch, residual = LowRankSketch(job_context.plan.layout, bases).project(parameters, progress)
    seed = derive_seed(job_context.job_config.seed, work.task.round, work.device, "residual")
    store_residual(state, residual / max(weight, np.float32(1)), seed)
    return replace(addend, parameters=sketch.tobytes()), pack_arrays(state)


def _allows_residual(job_context: JobContext) -> bool:
    return job_context.algorithm.supports_residual and job_context.device_config.policy.allows_residual
