"""The operator's view, for tasks. Its methods are those of `Broker`, as `_twins` explains."""

from ._broker import Broker, BrokerHandle
from ._twins import Awaiting, awaited


class AsyncBroker(BrokerHandle, Awaiting):
    """`Broker`, with every method awaited."""

    __slots__ = ()

    list = awaited(Broker.list)
    get = awaited(Broker.get)
    stop = awaited(Broker.stop)
    destroy = awaited(Broker.destroy)
    audit = awaited(Broker.audit)
    iter_audit = awaited(Broker.iter_audit)
    doctor = awaited(Broker.doctor)
    profile = awaited(Broker.profile)
    gc = awaited(Broker.gc)
    undo = awaited(Broker.undo)
    snapshots = awaited(Broker.snapshots)
    export_snapshot = awaited(Broker.export_snapshot)
    import_snapshot = awaited(Broker.import_snapshot)
    delete_snapshot = awaited(Broker.delete_snapshot)
    images = awaited(Broker.images)
    pull_image = awaited(Broker.pull_image)
    build_image = awaited(Broker.build_image)
    import_image = awaited(Broker.import_image)
    export_image = awaited(Broker.export_image)
    delete_image = awaited(Broker.delete_image)
    prune_images = awaited(Broker.prune_images)
