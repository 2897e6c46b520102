"""A Flower Grid over Flower's link state, which the Fleet calls of real clients drain and fill.

Contents travel inside their messages. Flower's object store would cost a dozen calls and several hashes an exchange.
"""

import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from threading import Condition

from flwr.app import Message
from flwr.common.constant import HEARTBEAT_PATIENCE, NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.common.serde import message_from_proto
from flwr.proto.fleet_pb2 import PullMessagesRequest, PullMessagesResponse, PushMessagesRequest, PushMessagesResponse
from flwr.server.superlink.linkstate.in_memory_linkstate import InMemoryLinkState
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.superlink.federation import NoOpFederationManager

from clinmm.runtime.codes import Code, RefusalError
from clinmm.transport.base_grid import BaseGrid
from clinmm.transport.encoding import encode_into

HOLD_SECONDS = 20.0
"""A pull stays open this long for a message, so that there is no polling delay."""


class FleetGrid(BaseGrid):
    def __init__(self, silence: float) -> None:
        """A node that has not been heard from for `silence` seconds is offline, and its messages fail."""
        self._state = InMemoryLinkState(NoOpFederationManager(), InMemoryObjectStore())
        run = self._state.create_run(None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP)
        super().__init__(run)
        self._silence, self._changed = silence, Condition()
        self._pulls: Counter[int] = Counter()

    def node_of(self, site: str) -> int:
        with self._changed:
            known = self._state.get_node_id_by_public_key(site.encode())
            return known or self._state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, site.encode(), self._silence)

    def heard_from(self, site: str) -> None:
        self._state.acknowledge_node_heartbeat(self.node_of(site), self._silence / HEARTBEAT_PATIENCE)

    def left(self, site: str) -> None:
        self._state.deactivate_node(self.node_of(site))

    def pull(self, site: str, request: PullMessagesRequest, is_open: Callable[[], bool]) -> PullMessagesResponse:
        """The Fleet's PullMessages, for the site whose certificate was shown."""
        node, deadline = self._own_node(site, request.node.node_id), time.monotonic() + HOLD_SECONDS
        with self._changed:
            self._pulls[node] += 1
            turn = self._pulls[node]
            self._changed.notify_all()
            # Flower hands a message out once. A client answers before it pulls again, so it has lost any that it owes.
            for message in self._state.message_ins_store.values():
                answered = message.metadata.message_id in self._state.message_ins_id_to_message_res_id
                if message.metadata.dst_node_id == node and not answered:
                    message.metadata.delivered_at = ""
            while not (messages := self._state.get_message_ins(node, limit=1)) and time.monotonic() < deadline:
                self._changed.wait(1)
                if self._pulls[node] != turn or not is_open():
                    break
        response = PullMessagesResponse()
        for message in messages:
            encode_into(response.messages_list.add(), message)
        return response

    def push(self, site: str, request: PushMessagesRequest) -> PushMessagesResponse:
        """The Fleet's PushMessages. A reply that comes too late is dropped."""
        node = self._own_node(site, request.node.node_id)
        try:
            (sent,) = map(message_from_proto, request.messages_list)
        except (ValueError, TypeError, KeyError):
            raise RefusalError(Code.BAD_REQUEST) from None
        self._own_node(site, sent.metadata.src_node_id)
        with self._changed:
            if asked := self._state.message_ins_store.get(sent.metadata.reply_to_message_id):
                if asked.metadata.dst_node_id != node:
                    raise RefusalError(Code.WRONG_SITE)
                # Built anew, so that nothing rests on the site's clock or on what else it claims.
                reply = (
                    Message(sent.content, reply_to=asked) if sent.has_content() else Message(sent.error, reply_to=asked)
                )
                self._state.store_message_res(self.identified(reply, uuid.uuid4().hex))
                self._changed.notify_all()
        return PushMessagesResponse()

    def _own_node(self, site: str, claimed: int) -> int:
        if claimed != self.node_of(site):
            raise RefusalError(Code.WRONG_SITE)
        return claimed

    def get_node_ids(self) -> set[int]:
        return self._state.get_nodes(self.run.run_id)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        with self._changed:
            stored = [self._state.store_message_ins(self.identified(message, uuid.uuid4().hex)) for message in messages]
            self._changed.notify_all()
        return [name for name in stored if name]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        with self._changed:
            replies = self._state.get_message_res(set(message_ids), self.run.run_id)
            self._state.delete_messages({reply.metadata.reply_to_message_id for reply in replies})
            self._state.object_store.clear()  # Flower keeps a copy of each "node unavailable" reply there.
        return replies

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        waiting, replies = set(self.push_messages(messages)), []
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        with self._changed:
            while True:
                replies += self.pull_messages(waiting)
                waiting -= {reply.metadata.reply_to_message_id for reply in replies}
                if not waiting or time.monotonic() > deadline:
                    self._state.delete_messages(waiting)
                    return replies
                self._changed.wait(0.25)
