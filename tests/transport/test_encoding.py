import numpy as np
import pytest
from flwr.app import ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.common.serde import message_to_proto
from flwr.proto.message_pb2 import Message as ProtoMessage

from clinmm.transport.encoding import encode_into
from clinmm.transport.local_grid import LocalGrid
from clinmm.transport.protocol import Reply, Uploaded
from clinmm.transport.records import MESSAGE_TYPE, pack

CONTENTS = [
    RecordDict(),
    pack(Reply(answer=Uploaded(uploaded=True))),
    pack(Reply(answer=Uploaded(uploaded=True)), np.arange(5, dtype=np.uint32)),
    pack(Reply(answer=Uploaded(uploaded=True)), np.zeros(0, np.float32)),
    RecordDict({"none": ArrayRecord(), "two": ArrayRecord([np.eye(2), np.ones(3)]), "m": MetricRecord({"x": 1})}),
    Error(101),
]


@pytest.mark.parametrize("content", CONTENTS)
def test_a_message_is_encoded_as_flower_encodes_it(content):
    LocalGrid({})  # Lets this process make messages.
    message, encoded = Message(content, reply_to=Message(RecordDict(), 100, MESSAGE_TYPE)), ProtoMessage()
    encode_into(encoded, message)
    assert encoded.SerializeToString() == message_to_proto(message).SerializeToString()
