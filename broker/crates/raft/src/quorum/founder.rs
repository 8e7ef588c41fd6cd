//! A disk that was formatted with `--standalone` while the real quorum was down founds a second one
//! under the same cluster id. It must not lead the first one's nodes, which would drop their logs.

use ferry_wire::Offset;

use super::Quorum;
use super::serve::divergence;
use crate::{LogView, Request};

impl Quorum {
    /// A node that has been the only voter from the start has begun every epoch, and has every record.
    pub(super) fn is_from_another_quorum(&self, request: &Request, log: &impl LogView) -> bool {
        let is_founder = self.is_sole_voter()
            && !self.is_catching_up()
            && log.start().offset == Offset(0)
            && log.voters().at(Offset(0)).is_some_and(|it| it.find(self.local.key).is_some())
            && log.voters().before(log.end().offset).all(|(_, voters)| voters.len() == 1);
        is_founder
            && match request {
                Request::Vote(_) | Request::BeginEpoch { .. } | Request::EndEpoch { .. } => true,
                Request::Fetch(fetch) => {
                    fetch.log_end.offset > Offset(0) && divergence(fetch.log_end, log).is_some()
                }
                Request::FetchSnapshot(_) | Request::UpdateVoter { .. } => false,
            }
    }
}
