"""The first argument of `cluster` and `explore`."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from anndata import AnnData

from opscorrect.errors import InputError
from opscorrect.genes.profiles import GeneProfiles
from opscorrect.hits.results import Profiles
from opscorrect.hits.storage import read_profiles
from opscorrect.io.h5ad_reader import open_embeddings
from opscorrect.outputs import compute_fingerprint
from opscorrect.paths import PathInput


@dataclass(frozen=True)
class GeneInput:
    """Gene profiles, the other results of `profiles` if they came with them, and the paths that they depend on."""

    genes: GeneProfiles
    profiles: Profiles | None
    paths: list[Path]

    @classmethod
    def from_argument(
        cls, source: PathInput | Profiles | AnnData, rep: str | None, *, reads_responders: bool = False
    ) -> "GeneInput":
        """Read a `profiles` directory or an `.h5ad` file, or take their contents from memory."""
        paths = []
        if not isinstance(source, Profiles | AnnData):
            paths.append(Path(source))
            if not paths[0].exists():
                raise InputError(
                    f"{source} does not exist. Run opscorrect profiles first, or name an .h5ad file of gene profiles."
                )
            if paths[0].is_dir():
                source = read_profiles(paths[0], ["responders"] if reads_responders else [])
        elif isinstance(source, Profiles) and source.embeddings_path and source.embeddings_path.exists():
            paths.append(source.embeddings_path)
        profiles = source if isinstance(source, Profiles) else None
        with open_embeddings(source.genes if isinstance(source, Profiles) else source) as embeddings:
            return cls(GeneProfiles.from_embeddings(embeddings, rep), profiles, paths)

    def compute_fingerprint(self) -> str:
        """Compute a fingerprint of the profiles and their labels, which need not have come from a file."""
        return compute_fingerprint(hashlib.sha256(self.genes.values.tobytes()).hexdigest(), self.genes.table.to_csv())
