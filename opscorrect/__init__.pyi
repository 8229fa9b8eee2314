from . import pl as pl
from . import tl as tl
from .api.demo import demo as demo
from .api.embed import embed as embed
from .api.embed import write_embeddings as write_embeddings
from .api.evaluate import evaluate as evaluate
from .api.ingest import ingest as ingest
from .api.inspect import inspect as inspect
from .api.inspection import Inspection as Inspection
from .api.profiles import profiles as profiles
from .api.sample import read_sample as read_sample
from .api.simulate import simulate as simulate
from .api.swap import swap as swap
from .api.train import train as train
from .datasets.images import Crops as Crops
from .datasets.images import open_crops as open_crops
from .errors import InputError as InputError
from .errors import OpscorrectError as OpscorrectError
from .errors import UndefinedScore as UndefinedScore
from .evaluation.evaluation import Evaluation as Evaluation
from .hits.results import Profiles as Profiles
from .pl.swaps import Swaps as Swaps
from .runs.run import Run as Run
from .runs.run import open_run as open_run
from .simulation.settings import Simulation as Simulation

__version__: str
