"""The sensitivity self-test, which an encoder from another package must pass before it meets a patient.

It runs the encoder in the study's own shape, on made-up stays. It finds mistakes, and is no defence against code that
means harm. The heads are clinmm's own, so a fixed random direction in the encoder's output stands in for the loss.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from clinmm.models.encoder import ALONE, Encoder, Mode
from clinmm.models.inputs import Inputs
from clinmm.models.plugins import plugin_errors, title_of
from clinmm.models.probes import DAMAGE, largest_shift, looped_clipped_sum, make_awkward
from clinmm.models.random_inputs import emptied, random_inputs_for, random_network
from clinmm.models.scoring import run
from clinmm.privacy.clipping import Clipper, UncoveredLayerError
from clinmm.runtime.compute import deterministic, device
from clinmm.runtime.errors import ClinmmError
from clinmm.study.schema import Study

PATIENTS, CHUNK, CLIP = 8, 32, 0.05
_TRAINING = Mode(keep=lambda shape, chance: torch.ones(shape, dtype=torch.bool))
_MIXES = (
    "One stay's result depends on the other stays of its batch. Never reduce, normalise or attend over the first axis."
)


def require_self_test(study: Study) -> None:
    """Raises if the study names an installed encoder that fails. It imports that encoder's package."""
    if not study.model.package:
        return
    with plugin_errors(study.model, "failed the sensitivity self-test, on made-up stays"):
        problem = first_problem(study)
    if problem:
        raise ClinmmError(f"{title_of(study.model)} failed the sensitivity self-test. {problem}")


@deterministic()
def first_problem(study: Study) -> str | None:
    """Return the first thing that the encoder's author must change, if there is any."""
    try:
        return next(_SelfTest(study.of_model()).problems(), None)
    except UncoveredLayerError as error:
        return str(error)


class _SelfTest:
    def __init__(self, study: Study) -> None:
        self.study, self.network = study, random_network(study).to(device())
        self.encoder, self.random = self.network.encoder, torch.Generator().manual_seed(0)
        self.loss = nn.Linear(self.encoder.width, 1, bias=False)
        nn.init.normal_(self.loss.weight, generator=self.random)
        self.model = nn.ModuleDict({"encoder": self.encoder, "loss": self.loss}).to(device())
        self.clipper = Clipper(self.model, CLIP)

    def problems(self) -> Iterator[str]:
        """Yield the problems. Each check assumes that those before it have passed."""
        if self.encoder.links_patients:
            yield "It sets links_patients, which only clinmm's own patient graph may."
        if type(self.encoder).forward is not Encoder.forward:
            yield "It defines forward, which scoring does not call. Define trunk, and perhaps top."
        before = self._attributes()
        if (shape := self.encoder(self._stays(3)).shape) != (3, self.encoder.width):
            yield f"For 3 stays its output has the shape {list(shape)}, and not [3, {self.encoder.width}]."
        for mode in (ALONE, _TRAINING):
            self.encoder(self._stays(3), mode)
            for name, value in self._attributes().items():
                if name not in before or not torch.equal(value, before[name]):
                    yield f"Running it changes {name}. Threads share an encoder, so it may keep nothing of a batch."
            yield from self._company(mode)
            yield from self._gradients(mode)
        yield from self._copies()
        yield from self._empty_records()
        yield from self._removals()

    def _stays(self, count: int, damage: float | None = None) -> Inputs:
        inputs = random_inputs_for(self.study, count, self.random)
        if damage is not None:
            make_awkward(inputs, damage)
        return inputs.to(device())

    def _losses(self, inputs: Inputs, mode: Mode) -> Tensor:
        return self.loss(self.encoder(inputs, mode))[:, 0]

    def _attributes(self) -> dict[str, Tensor]:
        """The tensors that the encoder's layers hold, other than weights."""
        own = {
            f"{name}.{key}": value
            for name, layer in self.model.named_modules()
            for key, value in vars(layer).items()
            if isinstance(value, Tensor)
        }
        return {name: value.detach().clone() for name, value in (own | dict(self.model.named_buffers())).items()}

    def _own_results(self, inputs: Inputs, mode: Mode) -> Tensor:
        """For each stay, the encoder's output and the squared norm of each weight's gradient."""
        norms = self.clipper.squared_norms(lambda: self._losses(inputs, mode), len(inputs))
        with torch.no_grad():
            return torch.cat([self.encoder(inputs, mode), norms], 1)

    def _company(self, mode: Mode) -> Iterator[str]:
        """A stay's output and gradient must be the same bits at any place in a batch, and beside any other stays."""
        stays, half = self._stays(CHUNK), CHUNK // 2
        first = self._own_results(stays, mode)
        if not first.isfinite().all():
            yield "Its output or its gradient is not finite for ordinary stays."
        moved = []
        for shift, damage in ((1, None), (7, DAMAGE["extreme"]), (half, DAMAGE["nan"])):
            company = self._stays(half, damage)
            batch = Inputs.join([company[:shift], stays[:half], company[shift:]])
            moved.append(self._own_results(batch, mode)[shift : shift + half])
        if not torch.equal(self._own_results(stays, mode), first):
            yield (
                "The same stays gave two different results. Keep nothing from one call to the next, "
                "and take dropout from clinmm.models.layers.dropout."
            )
        if not all(torch.allclose(each, first[:half], rtol=1e-3, atol=1e-4) for each in moved):
            yield _MIXES
        if not all(torch.equal(each, first[:half]) for each in moved):
            yield (
                "The rounding of a stay's result depends on its place in the batch, or on the other stays, and large "
                "weights could magnify that. Use widths that are multiples of 16, and only +, -, * and / on "
                "inputs.measurements."
            )

    def _gradients(self, mode: Mode) -> Iterator[str]:
        stays = self._stays(PATIENTS)
        with torch.no_grad():
            singly = torch.cat([self.encoder(stays[row : row + 1], mode) for row in range(PATIENTS)])
            if not torch.allclose(self.encoder(stays, mode), singly, rtol=1e-3, atol=1e-4):
                yield _MIXES
        # Unclipped, so that one weight's error does not reach the others through the norm.
        fast = Clipper(self.model, math.inf).clipped_sum(lambda: self._losses(stays, mode), PATIENTS)
        slow = looped_clipped_sum(self.model, lambda rows: self._losses(stays[rows], mode), PATIENTS, math.inf)
        sizes = {name: weight.numel() for name, weight in self.model.named_parameters()}
        errors = {
            name: (error.norm() / (part.norm() + 1e-3 * slow.norm() + 1e-30)).item()
            for name, error, part in zip(sizes, *(x.split([*sizes.values()]) for x in (fast - slow, slow)), strict=True)
        }
        if not max(errors.values()) <= 2e-3:
            yield (
                f"The recorded gradient of {max(errors, key=errors.__getitem__)} differs from plain autograd's. "
                "Use a weight only by calling its layer, and do not change a layer's input or output in place."
            )

    def _copies(self) -> Iterator[str]:
        """Check that two copies agree, since each site builds its own and is sent only the weights."""
        copy, stays = random_network(self.study, seed=1).to(device()), self._stays(PATIENTS)
        copy.set_weights(self.network.weights())
        if not torch.allclose(copy.encoder(stays), self.encoder(stays), rtol=1e-3, atol=1e-4):
            yield "Two copies with the same weights differ, as the sites' would. Draw nothing at random but weights."

    def _empty_records(self) -> Iterator[str]:
        """Check empty records and batches, since after approval neither may make a site fail."""
        stays = self._stays(CHUNK)
        blank = emptied(stays)
        run(self.network, blank[:0], None)
        run(self.network, stays[:2], ALONE, passes=3)
        if not self._own_results(blank, _TRAINING).isfinite().all():
            yield "Its output or its gradient is not finite for a stay with an empty record."

    def _removals(self) -> Iterator[str]:
        for name, damage in DAMAGE.items():
            if not largest_shift(self._total_without(self._stays(PATIENTS, damage)), PATIENTS) <= CLIP:
                yield f"Among {name} values, one stay moved the sum of clipped gradients by more than the clip norm."

    def _total_without(self, stays: Inputs) -> Callable[[int | None], Tensor]:
        def total(gone: int | None) -> Tensor:
            rows = torch.tensor([row for row in range(len(stays)) if row != gone])
            chunk, counted = stays.chunk(rows, CHUNK), torch.arange(CHUNK, device=device()) < len(rows)
            return self.clipper.clipped_sum(lambda: self._losses(chunk, _TRAINING) * counted, CHUNK)

        return total
