#include "server/membership/etcd.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "proto/base/environment.h"
#include "proto/base/messages.h"
#include "proto/base/mutex.h"
#include "proto/etcd.pb.h"
#include "proto/net/network.h"
#include "proto/status_macros.h"
#include "server/membership/placements.h"

namespace paramd {
namespace {

using Compare = etcd::TxnRequest::Compare;

// With its default election timeout, etcd grants no shorter lease.
constexpr int kLeaseSeconds = 2;
constexpr absl::Duration kTimeout = absl::Seconds(1);

Compare& AddCompare(Compare::Target target, const std::string& key, etcd::TxnRequest& request) {
  Compare& compare = *request.add_compare();
  compare.set_target(target);
  compare.set_key(key);
  return compare;
}

class Etcd final : public MetadataStore {
 public:
  Etcd(EtcdOptions options, Network& network)
      : network_(network), options_(std::move(options)), member_(Connect(0)) {
    all_keys_.set_key(options_.prefix + "/");
    all_keys_.set_range_end(options_.prefix + "0");  // The character after the slash.
  }

  absl::StatusOr<Listing> Read() override {
    etcd::RangeResponse response;
    RETURN_IF_ERROR(Call("KV/Range", all_keys_, response));
    Listing listing{.revision = response.header().revision()};
    for (const etcd::KeyValue& entry : response.kvs())
      RETURN_IF_ERROR(Apply(entry, /*deleted=*/false, listing));
    return listing;
  }

  absl::StatusOr<bool> Swap(int64_t map_revision, const v1::ClusterMap& map) override {
    etcd::TxnRequest request;
    AddCompare(Compare::MOD, MapKey(), request).set_mod_revision(map_revision);
    etcd::PutRequest& put = *request.add_success()->mutable_put();
    put.set_key(MapKey());
    put.set_value(map.SerializeAsString());
    etcd::TxnResponse response;
    RETURN_IF_ERROR(Call("KV/Txn", request, response));
    return response.succeeded();
  }

  absl::StatusOr<int64_t> Renew() override {
    if (lease_.id() == 0) return 0;
    etcd::LeaseResponse lease;
    // This is a stream, which etcd ends once it has answered all that it was sent.
    RETURN_IF_ERROR(Call("Lease/LeaseKeepAlive", lease_, lease));
    if (lease.ttl() > 0) return lease.header().revision();
    lease_.clear_id();
    return 0;
  }

  absl::Status Register(const v1::Process& process) override {
    if (lease_.id() == 0) {
      etcd::LeaseGrantRequest grant;
      grant.set_ttl(kLeaseSeconds);
      etcd::LeaseResponse lease;
      RETURN_IF_ERROR(Call("Lease/LeaseGrant", grant, lease));
      lease_.set_id(lease.id());
    }
    // etcd sends a transaction with a put through its log and its quota whichever branch it takes.
    // If the key is as it should be, no revision is used up, and no watcher is woken.
    etcd::TxnRequest request;
    etcd::PutRequest& put = *request.add_failure()->mutable_put();
    put.set_key(ProcessKey(process.address()));
    put.set_value(process.SerializeAsString());
    put.set_lease(lease_.id());
    AddCompare(Compare::VALUE, put.key(), request).set_value(put.value());
    AddCompare(Compare::LEASE, put.key(), request).set_lease(put.lease());
    etcd::TxnResponse response;
    return Call("KV/Txn", request, response);
  }

  void Leave() override {
    etcd::Response response;
    // If this fails, the lease soon ends by itself.
    if (lease_.id() != 0) Call("Lease/LeaseRevoke", lease_, response).IgnoreError();
  }

  absl::Status Watch(absl::FunctionRef<void(const Listing&)> changed,
                     const std::function<bool()>& interrupted) override {
    // The watch shares its connection with the renewals, which notice if that member is cut off.
    const Member member = Current();
    ASSIGN_OR_RETURN(Listing listing, Read());
    changed(listing);
    etcd::WatchRequest request;
    request.mutable_create()->set_key(all_keys_.key());
    request.mutable_create()->set_range_end(all_keys_.range_end());
    request.mutable_create()->set_start_revision(listing.revision + 1);
    etcd::WatchResponse response;
    absl::Status understood;
    const auto take_events = [&] {
      if (response.events().empty()) return !response.canceled();
      for (const auto& event : response.events())
        understood.Update(
            Apply(event.kv(), event.type() == etcd::WatchResponse::Event::DELETE, listing));
      listing.revision = response.header().revision();
      if (understood.ok()) changed(listing);
      return understood.ok();
    };
    member.channel
        ->Subscribe("/etcdserverpb.Watch/Watch", request, response, take_events, interrupted)
        .IgnoreError();
    return understood;
  }

  void Close() override {
    const MutexLock lock(mu_);
    closed_ = true;
    member_.channel->Close();
  }

 private:
  // The connection to the member of etcd that is in use.
  struct Member {
    size_t number;
    std::string endpoint;
    std::shared_ptr<Channel> channel;
  };

  // One endpoint can stand for several members, as a name with several addresses or as a proxy. So
  // each failure gets a new connection, and each round through the endpoints the next address.
  Member Connect(size_t number) const {
    const size_t count = options_.endpoints.size();
    const std::string& endpoint = options_.endpoints[number % count];
    return {number, endpoint, network_.Dial(endpoint, options_.credentials, number / count)};
  }

  Member Current() {
    const MutexLock lock(mu_);
    return member_;
  }

  std::string MapKey() const { return options_.prefix + "/map"; }
  std::string ProcessKey(std::string_view address) const {
    return absl::StrCat(options_.prefix, "/processes/", address);
  }

  absl::Status Apply(const etcd::KeyValue& entry, bool deleted, Listing& listing) const {
    bool understood = true;
    if (entry.key() == MapKey()) {
      listing.map.Clear();
      listing.map_revision = deleted ? 0 : entry.mod_revision();
      understood = deleted || (listing.map.ParseFromString(entry.value()) && IsUsable(listing.map));
    } else if (std::string_view address = entry.key();
               absl::ConsumePrefix(&address, ProcessKey(""))) {
      Processes& processes = listing.processes;
      auto place = std::ranges::lower_bound(processes, address, {}, &v1::Process::address);
      if (place != processes.end() && place->address() == address) place = processes.erase(place);
      understood = deleted || processes.emplace(place)->ParseFromString(entry.value());
    }
    if (understood) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrCat(
        "the key ", Quoted(entry.key()), " is not paramd's; choose another --etcd-prefix"));
  }

  absl::Status Call(std::string_view method, const google::protobuf::MessageLite& request,
                    google::protobuf::MessageLite& response) {
    const Member member = Current();
    const absl::Status status = member.channel->Call(absl::StrCat("/etcdserverpb.", method),
                                                     request, Now() + kTimeout, response);
    if (status.ok()) return status;
    const std::string message = absl::StrCat(member.endpoint, ": ", status.message());
    // The alarm for the quota is the whole cluster's, so no other member would do better.
    if (absl::IsResourceExhausted(status)) return absl::ResourceExhaustedError(message);
    const MutexLock lock(mu_);
    if (member_.number == member.number && !closed_) {
      member_.channel->Close();
      member_ = Connect(member.number + 1);
    }
    return absl::UnavailableError(message);
  }

  Network& network_;
  const EtcdOptions options_;
  etcd::RangeRequest all_keys_;
  etcd::LeaseRequest lease_;

  Mutex mu_;
  Member member_ ABSL_GUARDED_BY(mu_);
  bool closed_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace

std::unique_ptr<MetadataStore> MakeEtcdMetadataStore(const EtcdOptions& options, Network& network) {
  return std::make_unique<Etcd>(options, network);
}

}  // namespace paramd
