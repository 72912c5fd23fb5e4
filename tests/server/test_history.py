from tunerd_proto.v1 import Event
from tunerd_server.runs.history import EventIndex


def test_a_requested_validation_of_the_first_release_does_not_replace_the_periodic_one():
    index = EventIndex()

    for sequence, folder in enumerate(["step-000004", "step-000004", "step-000004-9f2c"], 1):
        image = {"artifact": {"name": f"validations/{folder}/00-a-fox.png"}}
        index.add(Event(sequence=sequence, validation={"step": 4, "images": [image]}))

    assert sorted(index.validations.values()) == [2, 3]
