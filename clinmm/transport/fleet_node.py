"""A site's end of Flower's Fleet protocol."""

import grpc
from flwr.app import Message
from flwr.common.serde import message_from_proto
from flwr.proto.fleet_pb2 import PullMessagesRequest, PushMessagesRequest
from flwr.proto.fleet_pb2_grpc import FleetStub
from flwr.proto.node_pb2 import Node

from clinmm.runtime.codes import Code, RefusalError
from clinmm.transport.base_grid import context_of
from clinmm.transport.connection import Connection, UnreachableError
from clinmm.transport.encoding import encode_into


class FleetNode:
    """Its calls have no deadline, since a large model may be slow to arrive. Closing the connection ends them."""

    def __init__(self, connection: Connection, node: int) -> None:
        self.connection, self.node, self.context = connection, node, context_of(node)
        self._stub = FleetStub(connection.channel)

    def pull(self) -> Message | None:
        """Wait for the next message. None if there is none for a while."""
        response = self._call("PullMessages", PullMessagesRequest(node=Node(node_id=self.node)))
        try:
            return next(map(message_from_proto, response.messages_list), None)  # type: ignore[attr-defined]
        except (ValueError, TypeError, KeyError):
            raise RefusalError(Code.MALFORMED, "The coordinator sent a message that Flower cannot read.") from None

    def push(self, reply: Message) -> None:
        request = PushMessagesRequest(node=Node(node_id=self.node))
        encode_into(request.messages_list.add(), reply)
        self._call("PushMessages", request)

    def _call(self, name: str, request: object) -> object:
        try:
            return getattr(self._stub, name)(request)
        except grpc.RpcError as error:
            raise self.connection.explain(error) from None
        except ValueError:
            raise UnreachableError("The connection was closed.") from None
