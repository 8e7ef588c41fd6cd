//! The calls of cluster mirroring: the operator's, and those between nodes.

use ferry_mirror::calls::*;
use ferry_wire::forwarding::*;
use ferry_wire::mirror::*;
use ferry_wire::mirror_back::*;
use ferry_wire::synchronous::*;

use super::{Context, Handler};

macro_rules! handlers {
    ($($request:ty => $response:ident by $part:ident.$call:ident,)*) => {$(
        impl Handler for $request {
            async fn handle(self, context: &Context) -> $response {
                let answer = context.services.broker.mirroring.$part.$call(self).await;
                #[allow(clippy::needless_update, reason = "one response has only a status")]
                answer.unwrap_or_else(|error| $response { status: error.into(), ..Default::default() })
            }
        }
    )*};
}

handlers! {
    CreateMirrorRequest => CreateMirrorResponse by admin.create,
    StartMirrorRequest => StartMirrorResponse by admin.start,
    RestartMirrorRequest => RestartMirrorResponse by admin.restart,
    StopMirrorRequest => StopMirrorResponse by admin.stop,
    DeleteMirrorRequest => DeleteMirrorResponse by admin.delete,
    ListMirrorsRequest => ListMirrorsResponse by admin.list,
    DescribeMirrorsRequest => DescribeMirrorsResponse by admin.describe,
    SyncMirrorGroupsRequest => SyncMirrorGroupsResponse by admin.sync_groups,
    AlterMirrorRequest => AlterMirrorResponse by admin.alter,
    SteerMirrorRequest => SteerMirrorResponse by admin.steer,
    ForwardMirrorRequest => ForwardMirrorResponse by admin.forward,
    UnforwardMirrorRequest => UnforwardMirrorResponse by admin.unforward,
    PromoteMirrorRequest => PromoteMirrorResponse by admin.promote,
    DescribeForwardingRequest => DescribeForwardingResponse by admin.describe_forwarding,
    StartMirrorBackRequest => StartMirrorBackResponse by admin.start_back,
    StopMirrorBackRequest => StopMirrorBackResponse by admin.stop_back,
    ForwardingTaskRequest => ForwardingTaskResponse by forwarder.do_task,
    RunSwitchRequest => RunSwitchResponse by switcher.switch,
    AttachMirrorRequest => AttachMirrorResponse by admin.attach,
    ConfirmMirrorRequest => ConfirmMirrorResponse by admin.confirm,
    DetachMirrorRequest => DetachMirrorResponse by admin.detach,
    MirrorHistoryRequest => MirrorHistoryResponse by admin.history,
    ReadMirrorStatesRequest => ReadMirrorStatesResponse by coordinator.read_states,
    WriteMirrorStatesRequest => WriteMirrorStatesResponse by coordinator.write_states,
    DescribeMirrorLogsRequest => DescribeMirrorLogsResponse by leader.describe_logs,
    StoreMirrorOffsetsRequest => StoreMirrorOffsetsResponse by coordinator.store_offsets,
    RefreshMirrorRequest => RefreshMirrorResponse by coordinator.refresh,
    ListMirrorOffsetsRequest => ListMirrorOffsetsResponse by coordinator.list_offsets,
}

impl Handler for ChangeMirrorRequest {
    async fn handle(self, context: &Context) -> ChangeMirrorResponse {
        let decided = context
            .services
            .controller
            .commit(move |controller| self.change.decide(controller, &self.mirror));
        decided.await.unwrap_or_else(|error| ChangeMirrorResponse {
            status: error.into(),
            ..Default::default()
        })
    }
}
