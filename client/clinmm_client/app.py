"""The site's Flower ClientApp. Whatever goes wrong, all that leaves is a fixed code."""

import hashlib
from collections.abc import Callable

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from numpy.typing import NDArray

from clinmm.methods.method import Weights
from clinmm.privacy.ledger import Ledger
from clinmm.runtime.codes import Code, RefusalError
from clinmm.transport.protocol import Refused, Reply, Request, Step, Upload
from clinmm.transport.records import MESSAGE_TYPE, pack, unpack
from clinmm.transport.wire import Wire
from clinmm_client.charges import own_charge, take_charges
from clinmm_client.participant import Participant


def client_app(
    find_study: Callable[[str], Participant],
    ledger: Ledger,
    on_fault: Callable[[str, Exception], None],
    signing_key: Ed25519PrivateKey | None = None,
) -> ClientApp:
    """`find_study` refuses any hash that is not approved. `on_fault` keeps an unforeseen error at the site.

    With a `signing_key`, each answer carries the study's charge. A simulation is never restored, and gives none.
    """

    def answer(request: Request, weights: Weights | None) -> tuple[Reply, NDArray[np.uint32] | None]:
        study = request.study
        try:
            if signing_key and request.charge:
                take_charges(ledger, signing_key, [request.charge])
            given, vector = find_study(study).answer(request.step, weights)
            charge = own_charge(ledger, signing_key, study) if signing_key else None
            return Reply(answer=given, charge=charge), vector
        except RefusalError as refusal:
            return Reply(answer=Refused(code=refusal.code)), None
        except Exception as fault:
            on_fault(study, fault)
            return Reply(answer=Refused(code=Code.SITE_FAULT)), None

    def logged(message: Message, reply: Message, study: str, **details: object) -> Message:
        """No reply leaves unless the audit log has it."""
        try:
            ledger.note("request", study=study, **details)
        except Exception as fault:
            on_fault(study, fault)
            return Message(Error(Code.SITE_FAULT), reply_to=message)
        return reply

    def refuse(message: Message) -> Message:
        return logged(message, Message(Error(Code.MALFORMED), reply_to=message), "", answer=Code.MALFORMED.name)

    def handle(message: Message, context: Context) -> Message:
        try:
            request, weights = unpack(message.content, Request, "float32")
        except ValueError:
            return refuse(message)
        body, vector = answer(request, weights)
        return logged(
            message,
            Message(pack(body, vector), reply_to=message),
            request.study,
            step=_name(request.step),
            answer=body.answer.code.name if isinstance(body.answer, Refused) else "sent",
            reply_sha256=_digest(body, vector),
        )

    class App(ClientApp):
        def __call__(self, message: Message, context: Context) -> Message:
            return (
                super().__call__(message, context) if message.metadata.message_type == MESSAGE_TYPE else refuse(message)
            )

    app = App()
    app.train()(handle)
    return app


def _name(step: Step) -> str:
    return f"upload {step.training}.{step.round}" if isinstance(step, Upload) else step.step


def _digest(body: Wire, vector: NDArray[np.uint32] | None) -> str:
    digest = hashlib.sha256(body.model_dump_json().encode())
    digest.update(b"" if vector is None else vector.data)
    return digest.hexdigest()
