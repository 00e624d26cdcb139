#ifndef PARAMD_SERVER_API_METHODS_H_
#define PARAMD_SERVER_API_METHODS_H_

#include "server/api/node.h"

namespace paramd {

// Calls `visit(service, name, method)` for each unary call that a node answers. A transport adds
// the stream of Exchange, and its own OpenPipe.
template <typename Visitor>
void ForEachMethod(const Visitor& visit) {
  visit("Paramd", "GetCluster", &Node::GetCluster);
  visit("Paramd", "Create", &Node::Create);
  visit("Paramd", "Remove", &Node::Remove);
  visit("Paramd", "Describe", &Node::Describe);
  visit("Paramd", "Push", &Node::Push);
  visit("Paramd", "Pull", &Node::Pull);
  visit("Paramd", "Reserve", &Node::Reserve);
  visit("Paramd", "Heartbeat", &Node::Heartbeat);
  visit("Paramd", "Alter", &Node::Alter);
  visit("Paramd", "Scan", &Node::Scan);
  visit("Paramd", "ClaimEdits", &Node::ClaimEdits);
  visit("Paramd", "Attend", &Node::Attend);
  visit("Admin", "GetStatus", &Node::GetStatus);
  visit("Admin", "Set", &Node::Set);
  visit("Admin", "Digest", &Node::Digest);
  visit("Admin", "SaveSnapshot", &Node::SaveSnapshot);
  visit("Admin", "ListSnapshots", &Node::ListSnapshots);
  visit("Admin", "VerifySnapshot", &Node::VerifySnapshot);
  visit("Admin", "RemoveSnapshot", &Node::RemoveSnapshot);
  visit("Admin", "Restore", &Node::Restore);
  visit("Admin", "Resize", &Node::Resize);
  visit("Admin", "ReadPart", &Node::ReadPart);
  visit("Admin", "WritePart", &Node::WritePart);
  visit("Peering", "Call", &Node::HandlePeer);
}

}  // namespace paramd

#endif  // PARAMD_SERVER_API_METHODS_H_
