//! The calls of cluster mirroring: the operator's, and those between nodes.

use ferry_mirror::calls::*;
use ferry_wire::mirror::*;

use super::{Context, Handler};
use crate::mirror::{
    admin, calls, describe, group_removal, groups, refresh, reuse, standing, states,
};

macro_rules! handlers {
    ($($request:ty => $response:ident by $call:path,)*) => {$(
        impl Handler for $request {
            async fn handle(self, context: &Context) -> $response {
                let answer = $call(&context.node, self).await;
                #[allow(clippy::needless_update, reason = "one response has only a status")]
                answer.unwrap_or_else(|error| $response { status: error.into(), ..Default::default() })
            }
        }
    )*};
}

handlers! {
    CreateMirrorRequest => CreateMirrorResponse by admin::create,
    StartMirrorRequest => StartMirrorResponse by admin::start,
    RestartMirrorRequest => RestartMirrorResponse by admin::restart,
    StopMirrorRequest => StopMirrorResponse by admin::stop,
    DeleteMirrorRequest => DeleteMirrorResponse by admin::delete,
    ListMirrorsRequest => ListMirrorsResponse by describe::list,
    DescribeMirrorsRequest => DescribeMirrorsResponse by describe::describe,
    SyncMirrorGroupsRequest => SyncMirrorGroupsResponse by admin::sync_groups,
    AlterMirrorRequest => AlterMirrorResponse by admin::alter,
    SteerMirrorRequest => SteerMirrorResponse by admin::steer,
    MirrorHistoryRequest => MirrorHistoryResponse by reuse::history,
    ChangeMirrorRequest => ChangeMirrorResponse by calls::decide,
    ReadMirrorStatesRequest => ReadMirrorStatesResponse by states::read,
    WriteMirrorStatesRequest => WriteMirrorStatesResponse by states::write,
    DescribeMirrorLogsRequest => DescribeMirrorLogsResponse by standing::describe_logs,
    StoreMirrorOffsetsRequest => StoreMirrorOffsetsResponse by groups::store,
    RefreshMirrorRequest => RefreshMirrorResponse by refresh::on_demand,
    ListMirrorOffsetsRequest => ListMirrorOffsetsResponse by group_removal::list,
}
