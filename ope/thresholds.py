"""The thresholds that select a method or decide a status."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    """The thresholds by which an evaluation is planned and its estimates are flagged.

    They are fixed, and were set on the design problems of `benchmarks/`. `result.plan.thresholds` holds them.

    Attributes:
        max_singleton_fraction: Observations identify states if fewer than this fraction of the rows have a
            value that occurs in one episode only.
        min_rows_per_state_id: An integer column with this many rows per value holds state ids.
        max_order_p_value: A sparser one is numeric if outcomes vary with its order at this significance.
        max_mean_length_for_propensities: Missing propensities are estimated on continuous states only if
            episodes average at most this many steps, since their errors multiply.
        min_rows_per_pair: A one-step log gets a tabular Q-model with this many rows per state and action.
        max_kernel_dimensions: Wider states get the dueling Q-model, not the linear one on Fourier features.
        min_units: The minimum number of independent episodes or clusters.
        min_effective_size: The minimum effective sample size of a large log. A small log needs about half
            of its episodes. An average reward must be as precise as a mean of this many independent rewards.
        max_tail_index: The maximum Pareto shape of the largest weights.
        max_tail_factor: The maximum ratio of the weights' predicted second moment to the sample's.
        max_excess_survival: The maximum probability that the target outlasts every logged episode.
        max_mean_weight_z: The standard errors by which the mean weight or ratio may differ from 1.
        max_adaptivity_p_value: A log is adaptive if its propensities depend on the episode order at this
            significance.
        min_stabilizing_gain: `auto` replaces reliable weights by adaptive ones if these multiply the
            effective sample size by this factor.
        max_drift_z: The evidence, in standard errors, at which an adaptive log's environment drifts.
        min_retention: A lower probability of remaining in the log violates positivity.
        max_positivity_violation: The maximum fraction of episodes with such a violation.
        max_propensity_p_value: The significance level of each of the tests that can refute the propensities.
        max_confounder_p_value: That at which estimated ones take in a covariate which predicts the outcome.
        min_outcome_z: The evidence, in standard errors, at which a covariate predicts the outcome.
        max_propensity_bias: Refuted estimated propensities pass if they imply at most this bias, in standard
            errors.
        min_absent_count: An action that is expected this often in a region, and absent, has no support there.
        max_unsupported_fraction: The maximum fraction of the target's actions in such regions.
        min_unit_correlation_z: The evidence, in standard errors, at which a repeated id defines clusters.
        max_weight_error: REG and EMP fit no control variates past this standard error of the mean weight.
        max_jackknife_bias: The maximum bias of REG at a depth, in standard errors.
        min_episodes_per_control: With fewer effective episodes per control variate, a fit is
            overparameterized, and must have a smaller standard error than the simpler estimate.
        min_variance_gain: Such a pooled fit is dropped if the standard error without it is under this
            fraction of its own.
        max_model_precision_gain: A difference between tabular estimates is not used if its standard error is
            this many times smaller than that of a direct difference with reliable weights.
        max_correction_z: The maximum correction by control variates, in its own standard errors.
        max_markov_z: The evidence, in standard errors, at which the Markov property is rejected.
        max_unobserved_fraction: The maximum fraction of the target's steps on unobserved state-action pairs.
        max_single_episode_fraction: The maximum fraction of its steps in states of one episode only.
        max_unfinished_tabular: The maximum probability that the tabular model never terminates.
        min_memory_z: The evidence at which the tabular interval allows for a persistent hidden state.
        min_reference_size: The effective sample size from which poor weights may widen the tabular interval.
        max_out_of_distribution: The maximum fraction of simulated steps that are out of distribution.
        max_history_fraction: The maximum fraction of an outcome's variance that history explains beyond the
            observation.
        max_cloning_error: The maximum relative error of a behavior clone of the target.
        max_unfinished_simulated: The maximum probability that a simulated episode never terminates.
        max_model_error: The maximum relative error of a dynamics model of reduced observations. Any flagged
            model past it is replaced by MAGIC.
        block_count: The number of blocks into which one trajectory of a continuing task is split.
        min_block_length: The minimum number of steps of such a block.
        min_relaxation_times: The minimum length of truncated episodes, in relaxation times of the chain.
        max_value_spread: They may be shorter up to this ratio of the mean square of the centered state
            values under the policy, or at the truncations, to that in the log.
        max_sparse_pair_ratio: The maximum marginal ratio of a stationary table's least logged pairs, pooled.
        max_negative_weight: The maximum sum of a linear model's negative marginal ratios, over that of all.
        max_linear_inputs: The maximum number of inputs of a stationary linear model that is not flagged.
        max_basis_change_z: The standard errors by which dropping half of its features may change its value.
    """

    max_singleton_fraction: float = 0.3
    min_rows_per_state_id: int = 100
    max_order_p_value: float = 1e-3
    max_mean_length_for_propensities: int = 20
    min_rows_per_pair: int = 20
    max_kernel_dimensions: int = 16

    min_units: int = 10
    min_effective_size: int = 50
    max_tail_index: float = 0.7
    max_tail_factor: float = 4.0
    max_excess_survival: float = 0.01
    max_mean_weight_z: float = 4.0
    max_adaptivity_p_value: float = 1e-5
    min_stabilizing_gain: float = 1.5
    max_drift_z: float = 3.0
    min_retention: float = 0.05
    max_positivity_violation: float = 0.01

    max_propensity_p_value: float = 0.004
    max_confounder_p_value: float = 0.05
    min_outcome_z: float = 3.5
    max_propensity_bias: float = 1.0
    min_absent_count: float = 12.0
    max_unsupported_fraction: float = 0.005
    min_unit_correlation_z: float = 2.0

    max_weight_error: float = 0.3
    max_jackknife_bias: float = 0.5
    min_episodes_per_control: int = 5
    min_variance_gain: float = 0.9
    max_model_precision_gain: float = 3.0
    max_correction_z: float = 4.0

    max_markov_z: float = 3.5
    max_unobserved_fraction: float = 0.1
    max_single_episode_fraction: float = 0.5
    max_unfinished_tabular: float = 1e-3
    min_memory_z: float = 2.5
    min_reference_size: int = 5

    max_out_of_distribution: float = 0.1
    max_history_fraction: float = 0.15
    max_cloning_error: float = 0.15
    max_unfinished_simulated: float = 0.01
    max_model_error: float = 0.2

    block_count: int = 100
    min_block_length: int = 20
    min_relaxation_times: float = 4.0
    max_value_spread: float = 1.2
    max_sparse_pair_ratio: float = 10.0
    max_negative_weight: float = 0.2
    max_linear_inputs: int = 4
    max_basis_change_z: float = 2.0


THRESHOLDS = Thresholds()
