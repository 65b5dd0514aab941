"""The k-means libraries, each at its best settings."""

from kernelproof.studies.flash_kmeans.providers.base import Call, Fit, KMeansProvider, Lloyd, Ours, depart_for_card
from kernelproof.studies.flash_kmeans.providers.gpu_peers import (
    CuVS,
    FastKMeans,
    FastKMeansWhole,
    FastPytorchKMeans,
    Flashlib,
    FlashlibCute,
    FlashlibTriton,
)
from kernelproof.studies.flash_kmeans.providers.host_peers import FaissCpu, FaissGpu, ScikitLearn
from kernelproof.studies.flash_kmeans.providers.paper import (
    AtomicScatter,
    Autotuned,
    FlashKMeans,
    Materialised,
    MaterialisedInRelease,
    MaterialisedOnce,
)
from kernelproof.studies.flash_kmeans.providers.yours import Yours

__all__ = [
    "AtomicScatter",
    "Autotuned",
    "Call",
    "CuVS",
    "FaissCpu",
    "FaissGpu",
    "FastKMeans",
    "FastKMeansWhole",
    "FastPytorchKMeans",
    "Fit",
    "FlashKMeans",
    "Flashlib",
    "FlashlibCute",
    "FlashlibTriton",
    "KMeansProvider",
    "Lloyd",
    "Materialised",
    "MaterialisedInRelease",
    "MaterialisedOnce",
    "Ours",
    "ScikitLearn",
    "Yours",
    "depart_for_card",
]
