from . import viz
from .cli.config import preset
from .couplings.coupling import Coupling, Given
from .couplings.generated import Renewal, generate_pairs, repair_pairs
from .couplings.minibatch import Minibatch
from .couplings.semidiscrete import Semidiscrete, SemidiscreteCoupling
from .data.distributions import Distribution, Normal, as_distribution
from .data.toys import TOYS, EightGaussians, Moons, SCurve
from .errors import InputError, RectifiedError, RunError, SolverError
from .flows.flow import Flow
from .flows.frame import Frame
from .flows.likelihood import log_likelihood
from .flows.paths import BrownianBridge, VariancePreserving, interpolate, linear, trigonometric
from .flows.solvers import Adaptive, Solution, integrate
from .flows.times import Grid, LogitNormal, Uniform, UShaped
from .flows.velocity import Velocity
from .geometry.accuracy import continuity_residual, solver_errors
from .geometry.interpolation import (
    Cloud,
    displacement_interpolation,
    entropy,
    interaction_energy,
    mixture_interpolation,
    potential_energy,
)
from .geometry.marginal import dataset_velocity, gaussian_reflow, gaussian_velocity
from .geometry.optimality import (
    crossings,
    jacobian_asymmetry,
    monotonicity_violations,
    normalised_path_energy,
    repairing_saving,
)
from .geometry.straightness import (
    Estimate,
    Measures,
    curvature,
    kinetic_energy,
    straightness,
    time_variation,
    transport_cost,
)
from .nets.mlp import MLP
from .nets.potential import GradientField
from .ot.assignment import Assignment, assign
from .ot.costs import Cost
from .ot.distances import (
    c_transform,
    frechet_distance,
    optimal_plan,
    quantile_map,
    sinkhorn_divergence,
    sliced_wasserstein,
    wasserstein,
)
from .ot.gaussian import (
    AffineMap,
    Gaussian,
    GaussianMixture,
    gaussian_geodesic,
    gaussian_monge_map,
    gaussian_wasserstein,
)
from .ot.matchers import Exact, Independent, Sinkhorn, pair
from .pairs import Draw, PairInfo, Pairs
from .reports.illustrated import distill, reflow
from .reports.page import report
from .training.fit import fit
from .training.losses import pseudo_huber_loss, squared_loss
from .training.recipe import Recipe
from .training.run import load, save
