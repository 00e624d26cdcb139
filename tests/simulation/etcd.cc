#include "tests/simulation/etcd.h"

#include <algorithm>

#include "absl/strings/strip.h"
#include "proto/status_macros.h"

namespace paramd::sim {
namespace {

template <typename Range>
bool IsIn(const Range& range, const std::string& key) {
  return range.range_end().empty() ? key == range.key()
                                   : key >= range.key() && key < range.range_end();
}

absl::Status NoSpace() {
  return absl::ResourceExhaustedError("etcdserver: mvcc: database space exceeded");
}
absl::Status NoLease() { return absl::NotFoundError("etcdserver: requested lease not found"); }

}  // namespace

SimulatedEtcd::SimulatedEtcd(Wires& wires)
    : wires_(wires),
      scheduler_(wires.scheduler()),
      process_(scheduler_.AddProcess("etcd", "etcd")) {
  scheduler_.Spawn(process_, [this] {
    wires_.Listen(std::string(kAddress), [this](const StreamPtr& stream) { return Serve(stream); });
    // etcd looks for expired leases twice a second.
    for (;; Sleep(absl::Milliseconds(500))) ExpireLeases();
  });
}

void SimulatedEtcd::Wipe() {
  entries_.clear();
  leases_.clear();
}

void SimulatedEtcd::HoldElection(absl::Duration duration) {
  ++elections_;
  scheduler_.Spawn(process_, [this, duration] {
    Sleep(duration);
    // etcd adds its election timeout.
    for (auto& [id, lease] : leases_) lease.expiry = Now() + lease.ttl + absl::Seconds(1);
    --elections_;
    scheduler_.Wake(this);
  });
}

template <typename Request, typename Response>
absl::Status SimulatedEtcd::Answer(const StreamPtr& stream,
                                   absl::Status (SimulatedEtcd::*method)(const Request&,
                                                                         const Process&,
                                                                         Response&)) {
  Request request;
  Response response;
  wires_.Receive(*stream, request);
  // A call that waits for a leader takes effect even if its caller has given up by then.
  scheduler_.Await(this, [&] { return elections_ == 0; });
  RETURN_IF_ERROR((this->*method)(request, *stream->client, response));
  response.mutable_header()->set_revision(revision_);
  wires_.Reply(stream, response);
  return absl::OkStatus();
}

absl::Status SimulatedEtcd::Serve(const StreamPtr& stream) {
  const std::string_view method = absl::StripPrefix(stream->method, "/etcdserverpb.");
  if (method == "KV/Range") return Answer(stream, &SimulatedEtcd::Range);
  if (method == "KV/Txn") return Answer(stream, &SimulatedEtcd::Txn);
  if (method == "Lease/LeaseGrant") return Answer(stream, &SimulatedEtcd::Grant);
  if (method == "Lease/LeaseKeepAlive") return Answer(stream, &SimulatedEtcd::KeepAlive);
  if (method == "Lease/LeaseRevoke") return Answer(stream, &SimulatedEtcd::Revoke);
  return method == "Watch/Watch" ? Watch(stream) : absl::UnimplementedError(method);
}

absl::Status SimulatedEtcd::Range(const etcd::RangeRequest& request, const Process& /*client*/,
                                  etcd::RangeResponse& response) {
  for (const auto& [key, entry] : entries_) {
    if (IsIn(request, key)) *response.add_kvs() = entry.stored;
  }
  return absl::OkStatus();
}

bool SimulatedEtcd::Holds(const etcd::TxnRequest::Compare& compare) const {
  const auto found = entries_.find(compare.key());
  // A key that does not exist has no value to compare, and 0 for everything else.
  if (found == entries_.end())
    return !compare.has_value() && compare.mod_revision() == 0 && compare.lease() == 0;
  const auto& [stored, lease] = found->second;
  if (compare.has_value()) return stored.value() == compare.value();
  return compare.has_lease() ? lease == compare.lease()
                             : stored.mod_revision() == compare.mod_revision();
}

absl::Status SimulatedEtcd::Txn(const etcd::TxnRequest& request, const Process& client,
                                etcd::TxnResponse& response) {
  if (full_) return NoSpace();
  response.set_succeeded(
      std::ranges::all_of(request.compare(), [&](const auto& compare) { return Holds(compare); }));
  // paramd has one put in a transaction at most.
  for (const auto& operation : response.succeeded() ? request.success() : request.failure()) {
    const etcd::PutRequest& put = operation.put();
    if (put.lease() != 0 && !leases_.contains(put.lease())) return NoLease();
    etcd::KeyValue& stored = *history_.emplace_back().mutable_kv();
    stored.set_key(put.key());
    stored.set_value(put.value());
    stored.set_mod_revision(++revision_);
    entries_[put.key()] = {stored, put.lease()};
    on_put(stored, client);
  }
  scheduler_.Wake(this);
  return absl::OkStatus();
}

absl::Status SimulatedEtcd::Grant(const etcd::LeaseGrantRequest& request, const Process& /*client*/,
                                  etcd::LeaseResponse& response) {
  if (full_) return NoSpace();
  const absl::Duration ttl = absl::Seconds(request.ttl());
  leases_[++last_lease_] = {ttl, Now() + ttl};
  response.set_id(last_lease_);
  response.set_ttl(request.ttl());
  return absl::OkStatus();
}

absl::Status SimulatedEtcd::KeepAlive(const etcd::LeaseRequest& request, const Process& /*client*/,
                                      etcd::LeaseResponse& response) {
  response.set_id(request.id());
  const auto found = leases_.find(request.id());
  if (found == leases_.end()) return absl::OkStatus();
  Lease& lease = found->second;
  if (lease.expiry <= Now()) {
    EndLease(request.id());
  } else {
    lease.expiry = Now() + lease.ttl;
    response.set_ttl(absl::ToInt64Seconds(lease.ttl));
  }
  return absl::OkStatus();
}

absl::Status SimulatedEtcd::Revoke(const etcd::LeaseRequest& request, const Process& /*client*/,
                                   etcd::Response& /*response*/) {
  if (!leases_.contains(request.id())) return NoLease();
  EndLease(request.id());
  return absl::OkStatus();
}

void SimulatedEtcd::EndLease(int64_t id) {
  leases_.erase(id);
  const int64_t revision = revision_ + 1;
  std::erase_if(entries_, [&](const auto& entry) {
    if (entry.second.lease != id) return false;
    etcd::WatchResponse::Event& event = history_.emplace_back();
    event.set_type(etcd::WatchResponse::Event::DELETE);
    event.mutable_kv()->set_key(entry.first);
    event.mutable_kv()->set_mod_revision(revision_ = revision);
    return true;
  });
  scheduler_.Wake(this);
}

void SimulatedEtcd::ExpireLeases() {
  if (elections_ > 0) return;
  for (const auto& [id, lease] : std::map(leases_)) {
    if (lease.expiry <= Now()) EndLease(id);
  }
}

absl::Status SimulatedEtcd::Watch(const StreamPtr& stream) {
  etcd::WatchRequest request;
  wires_.Receive(*stream, request);
  for (size_t seen = 0; !stream->closed && !stream->broken && stream->client->alive();) {
    etcd::WatchResponse response;
    response.mutable_header()->set_revision(revision_);
    for (; seen < history_.size(); ++seen) {
      const etcd::KeyValue& changed = history_[seen].kv();
      if (changed.mod_revision() >= request.create().start_revision() &&
          IsIn(request.create(), changed.key()))
        *response.add_events() = history_[seen];
    }
    wires_.Reply(stream, response);
    scheduler_.Await(this, [&] { return seen < history_.size(); });
  }
  return absl::OkStatus();
}

}  // namespace paramd::sim
