from .cli.config import preset
from .couplings.coupling import Coupling, Given
from .couplings.generated import Renewal, generate_pairs, repair_pairs
from .couplings.minibatch import Minibatch
from .couplings.semidiscrete import Semidiscrete, SemidiscreteCoupling
from .data.distributions import Distribution, Draw, Normal, as_distribution
from .data.toys import TOYS, EightGaussians, Moons, SCurve
from .errors import InputError, RectifiedError, RunError, SolverError
from .flows.flow import Flow
from .flows.frame import Frame
from .flows.likelihood import log_likelihood
from .flows.paths import interpolate, linear
from .flows.solvers import Adaptive, Solution, integrate
from .flows.times import Grid, LogitNormal, Uniform, UShaped
from .flows.velocity import Velocity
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
from .ot.distances import optimal_plan, wasserstein
from .ot.matchers import Exact, Independent, Sinkhorn, pair
from .pairs import PairInfo, Pairs
from .reports import distill, reflow
from .training.fit import fit
from .training.losses import pseudo_huber_loss, squared_loss
from .training.recipe import Recipe
from .training.run import load, save
