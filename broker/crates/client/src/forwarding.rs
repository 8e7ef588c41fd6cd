//! Steering a mirror's forwarding. Every call is safe to repeat, and one that returns obstacles is
//! worth repeating.

use ferry_wire::forwarding::{
    DescribeForwardingRequest, DescribeForwardingResponse, ForwardMirrorRequest,
    ForwardMirrorResponse, PromoteMirrorRequest, PromoteMirrorResponse, UnforwardMirrorRequest,
    UnforwardMirrorResponse,
};

use crate::mirror::check;
use crate::{ClientError, Cluster};

impl Cluster {
    pub async fn forward_mirror(
        &self,
        request: &ForwardMirrorRequest,
    ) -> Result<ForwardMirrorResponse, ClientError> {
        let reply = self.ask_any(request).await?;
        check(&request.mirror, &reply.status).map(|()| reply)
    }

    pub async fn unforward_mirror(
        &self,
        request: &UnforwardMirrorRequest,
    ) -> Result<UnforwardMirrorResponse, ClientError> {
        let reply = self.ask_any(request).await?;
        check(&request.mirror, &reply.status).map(|()| reply)
    }

    /// Returns once the switch is decided, or is not. It is over when every partition is described
    /// as STOPPED.
    pub async fn promote_mirror(
        &self,
        request: &PromoteMirrorRequest,
    ) -> Result<PromoteMirrorResponse, ClientError> {
        let reply = self.ask_any(request).await?;
        check(&request.mirror, &reply.status).map(|()| reply)
    }

    pub async fn describe_forwarding(
        &self,
        request: &DescribeForwardingRequest,
    ) -> Result<DescribeForwardingResponse, ClientError> {
        let reply = self.ask_any(request).await?;
        check(&request.mirror, &reply.status).map(|()| reply)
    }
}
