"""Describes a job's privacy guarantee for the log, and checks that its model allows that guarantee."""

from msgspec.structs import replace

from broker_server.run import noise_check
from broker_server.run.lineage import Ancestor
from broker_server.run.state_store import PRIVACY_LEDGER_KEY, RunStateStore
from fedge.algorithms import FedBN
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.model.plan import Plan
from fedge.privacy import noise
from fedge.privacy.secure_aggregation import cohort, graph

TRUST_MODELS = {
    "local": "Each device adds all of it, and trusts no one.",
    "distributed": "Each device adds a share, and trusts the others in its cohort to add theirs.",
    "central": "The server adds it, and devices trust the server.",
}


def check_model_supports_privacy(job: Job, plan: Plan) -> None:
    """Raise FedgeError if `job` has differential privacy, and `plan` has buffers that devices send."""
    if not job.privacy.unit:
        return
    keeps_normalization_local = job.privacy.unit == "device" and isinstance(job.make_algorithm(), FedBN)
    for tensor in plan.tensors:
        if tensor.kind == "buffer" and not (keeps_normalization_local and tensor.normalization):
            raise FedgeError(
                "The model keeps statistics of its data, as BatchNorm does, and differential privacy does "
                "not cover those. Use GroupNorm or LayerNorm."
            )


def keep_stored_mechanism(job: Job, store: RunStateStore) -> Job:
    """Return `job`, with fixed privacy parameters if the run in `store` has trained without planned ones."""
    if not job.privacy.unit or store.get_metadata(PRIVACY_LEDGER_KEY):
        return job
    if not any(store.get_selection_counts().values()):
        return job
    resolved = job.resolved_privacy
    return job.replace_tables(
        privacy=replace(job.privacy, clip=resolved.clip, participations=resolved.participations)
    )


def describe_privacy(job: Job, plan: Plan, plan_bytes: bytes, lineage_summary: str = "") -> list[str]:
    """Return log lines with the digest of `job` and `plan_bytes`, the guarantee and any `lineage_summary`."""
    privacy = job.resolved_privacy
    digest = job.make_client_config(b"").compute_digest(plan_bytes)
    lines = [f"The job's digest, for a device's policy: {digest}"]
    unit_name = Ancestor.create(privacy, job.make_client_config(b"").data).unit_name
    if privacy.secure_aggregation:
        devices = range(job.round.devices or privacy.min_cohort)
        cohorts = cohort.partition_into_cohorts(devices, cohort.get_max_cohort_size(privacy))
        tolerance = describe_dropout_tolerance(len(cohorts[-1]))
        lines.append(f"Secure aggregation: the server learns only each cohort's sum. {tolerance}")
        if privacy.noise == "distributed" and len(cohorts) > 1:
            lines.append(
                f"One sum covers at most {cohort.MAX_COHORT_SIZE:,} devices, so a round has {len(cohorts)}. "
                f"Each adds all of the noise, which multiplies its deviation by {len(cohorts) ** 0.5:.2f}."
            )
    if privacy.measurement_share == 1:
        lines.append(
            f"Differential privacy for each {unit_name}: this measurement spends epsilon "
            f"{privacy.epsilon:g} at delta {privacy.delta:g}."
        )
    elif privacy.unit:
        scope = ", in this run's updates alone" if lineage_summary else ""
        is_planned = job.plans_noise or job.plans_participations
        rounds = "all of a device's" if is_planned else f"a device's {privacy.participations}"
        lines.append(
            f"Differential privacy for each {unit_name}{scope}: epsilon {privacy.epsilon:g} "
            f"at delta {privacy.delta:g}, over {rounds} rounds."
        )
        if privacy.measurement_share:
            lines.append(
                f"The devices' statistics and scores get {privacy.measurement_share:.0%} of the budget."
            )
        if lineage_summary:
            lines.append(lineage_summary)
        lines.append(f"{describe_mechanism(job)} {TRUST_MODELS[privacy.noise or 'local']}")
        lines.append(noise_check.describe_requirement(job, plan.layout.parameters))
    return lines


def describe_dropout_tolerance(member_count: int) -> str:
    """Return a sentence that says how many of a cohort's `member_count` members may drop out."""
    if member_count > graph.MAX_COMPLETE_GRAPH_SIZE:
        degree = 2 * graph.compute_graph_parameters(member_count).radius
        return (
            f"A cohort of {member_count}, with {degree} neighbors for each member, survives "
            f"{int(graph.MAX_DROPOUT_FRACTION * member_count)} dropouts, and its security bound allows for "
            f"{int(graph.MAX_COLLUDER_FRACTION * member_count)} members that collude with the server."
        )
    dropout_count = member_count - graph.compute_threshold(member_count)
    noun = "dropouts" if dropout_count > 1 else "dropout"
    return f"A cohort of {member_count} survives {dropout_count or 'no'} {noun}."


def describe_mechanism(job: Job) -> str:
    """Return how `job`, which has differential privacy, clips and adds noise."""
    privacy = job.resolved_privacy
    if privacy.unit == "device":
        norm = "a private estimate of their median norm" if job.plans_clip else f"a norm of {privacy.clip:g}"
        if job.plans_noise:
            correlation = ", and may be correlated between rounds (DP-FTRL)" if job.correlates_noise else ""
            return f"Updates are clipped to {norm}. The Gaussian noise follows the fleet's size{correlation}."
        multiplier = noise.compute_round_multiplier(privacy)
        return f"Updates are clipped to {norm}. The noise multiplier is {multiplier:.4g}."
    if job.plans_participations:
        privacy = replace(privacy, participations=job.rounds)
    training = job.make_client_config(b"").training
    small_device, large_device = (
        noise.get_sensitivity(job.data)
        * noise.plan_dp_sgd_steps(privacy, training, example_count).noise_multiplier
        for example_count in (1000, 10_000)
    )
    bound = "at most " if job.plans_participations else ""
    return (
        f"The noise multiplier is {bound}{small_device:.3g} for 1,000 examples, "
        f"and {large_device:.3g} for 10,000."
    )
