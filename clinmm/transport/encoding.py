"""Flower's messages as the bytes of its Fleet calls. Flower's own encoder copies a vector at each level of nesting."""

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.common.serde import message_to_proto, recorddict_to_proto
from flwr.common.serde_utils import metadata_to_proto
from flwr.proto.message_pb2 import Message as ProtoMessage


def encode_into(encoded: ProtoMessage, message: Message) -> None:
    """Make an empty `encoded` equal to Flower's `message_to_proto(message)`."""
    if message.has_error():
        encoded.CopyFrom(message_to_proto(message))
        return
    encoded.metadata.CopyFrom(metadata_to_proto(message.metadata))
    encoded.content.SetInParent()
    for key, record in message.content.items():
        if not isinstance(record, ArrayRecord):
            encoded.content.MergeFrom(recorddict_to_proto(RecordDict({key: record})))
            continue
        arrays = encoded.content.items.add(key=key).array_record
        arrays.SetInParent()
        for name, array in record.items():
            value = arrays.items.add(key=name).value
            value.dtype, value.stype, value.data = array.dtype, array.stype, array.data
            value.shape.extend(array.shape)
