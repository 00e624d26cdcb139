#include "server/rpc/etcd.h"

#include <deque>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "grpcpp/impl/proto_utils.h"
#include "grpcpp/support/sync_stream.h"
#include "proto/clock.h"
#include "proto/connection.h"
#include "proto/etcd.pb.h"
#include "proto/limits.h"
#include "proto/link.h"
#include "proto/status_macros.h"
#include "server/pool/placements.h"

namespace paramd {
namespace {

// With its default election timeout, etcd grants no shorter lease.
constexpr int kLeaseSeconds = 2;
constexpr absl::Duration kTimeout = absl::Seconds(1);

class Etcd final : public Registry {
 public:
  explicit Etcd(EtcdOptions options) : options_(std::move(options)) {
    for (const std::string& endpoint : options_.endpoints)
      links_.emplace_back(endpoint, options_.credentials);
    all_keys_.set_key(options_.prefix + "/");
    all_keys_.set_range_end(options_.prefix + "0");  // The character after the slash.
  }

  absl::StatusOr<Listing> Read() override {
    etcd::RangeResponse response;
    RETURN_IF_ERROR(Call("KV/Range", all_keys_, response));
    Listing listing{.revision = response.header().revision()};
    for (const etcd::KeyValue& entry : response.kvs()) {
      bool understood = true;
      if (entry.key() == MapKey()) {
        listing.map_revision = entry.mod_revision();
        understood = listing.map.ParseFromString(entry.value()) && IsUsable(listing.map);
      } else if (entry.key().starts_with(ProcessKey(""))) {
        understood = listing.processes.emplace_back().ParseFromString(entry.value());
      }
      if (!understood) {
        return absl::FailedPreconditionError(absl::StrCat(
            "the key ", Quoted(entry.key()), " is not paramd's; choose another --etcd-prefix"));
      }
    }
    return listing;
  }

  absl::StatusOr<bool> Swap(int64_t map_revision, const v1::ClusterMap& map) override {
    etcd::TxnRequest request;
    etcd::TxnRequest::Compare& compare = *request.add_compare();
    compare.set_target(etcd::TxnRequest::Compare::MOD);
    compare.set_key(MapKey());
    compare.set_mod_revision(map_revision);
    etcd::PutRequest& put = *request.add_success()->mutable_put();
    put.set_key(MapKey());
    put.set_value(map.SerializeAsString());
    etcd::TxnResponse response;
    RETURN_IF_ERROR(Call("KV/Txn", request, response));
    return response.succeeded();
  }

  absl::StatusOr<int64_t> Renew(const v1::Process& process) override {
    etcd::LeaseResponse lease;
    // This is a stream, which etcd ends once it has answered all that it was sent.
    if (lease_.id() != 0) RETURN_IF_ERROR(Call("Lease/LeaseKeepAlive", lease_, lease));
    if (lease.ttl() > 0) return lease.header().revision();
    etcd::LeaseGrantRequest grant;
    grant.set_ttl(kLeaseSeconds);
    RETURN_IF_ERROR(Call("Lease/LeaseGrant", grant, lease));
    etcd::PutRequest put;
    put.set_key(ProcessKey(process.address()));
    put.set_value(process.SerializeAsString());
    put.set_lease(lease.id());
    etcd::Response response;
    RETURN_IF_ERROR(Call("KV/Put", put, response));
    lease_.set_id(lease.id());
    return response.header().revision();
  }

  void Leave() override {
    etcd::Response response;
    // If this fails, the lease soon ends by itself.
    if (lease_.id() != 0) Call("Lease/LeaseRevoke", lease_, response).IgnoreError();
  }

  void Watch(absl::FunctionRef<void()> changed) override {
    const absl::StatusOr<Address> address = Address::Parse(options_.endpoints[Current()]);
    if (!address.ok()) return;
    const absl::StatusOr<Connection> connection =
        Connection::Open(*address, options_.credentials, Now() + kTimeout);
    if (!connection.ok() || !SetWatched(&*connection)) return;
    const absl::Cleanup at_last = [&] { SetWatched(nullptr); };
    grpc::ClientContext context;
    const std::unique_ptr<grpc::ClientReaderWriter<etcd::WatchRequest, etcd::Response>> stream(
        grpc::internal::ClientReaderWriterFactory<etcd::WatchRequest, etcd::Response>::Create(
            connection->channel().get(),
            {"/etcdserverpb.Watch/Watch", grpc::internal::RpcMethod::BIDI_STREAMING}, &context));
    etcd::WatchRequest request;
    *request.mutable_create() = all_keys_;
    stream->Write(request);
    for (etcd::Response response; stream->Read(&response);) changed();
    std::ignore = stream->Finish();
  }

  void Close() override {
    for (Link& link : links_) link.Close();
    const absl::MutexLock lock(mu_);
    closed_ = true;
    if (watched_ != nullptr) watched_->Break();
  }

 private:
  std::string MapKey() const { return options_.prefix + "/map"; }
  std::string ProcessKey(std::string_view address) const {
    return absl::StrCat(options_.prefix, "/processes/", address);
  }

  size_t Current() {
    const absl::MutexLock lock(mu_);
    return current_;
  }

  bool SetWatched(const Connection* connection) {
    const absl::MutexLock lock(mu_);
    watched_ = closed_ ? nullptr : connection;
    return !closed_;
  }

  absl::Status Call(std::string_view method, const google::protobuf::MessageLite& request,
                    google::protobuf::MessageLite& response) {
    const size_t used = Current();
    const absl::Status status = links_[used].Call(absl::StrCat("/etcdserverpb.", method), request,
                                                  Now() + kTimeout, response);
    if (status.ok()) return status;
    const absl::MutexLock lock(mu_);
    if (current_ == used) {
      current_ = (used + 1) % links_.size();
      if (watched_ != nullptr) watched_->Break();
    }
    return absl::UnavailableError(absl::StrCat(options_.endpoints[used], ": ", status.message()));
  }

  const EtcdOptions options_;
  etcd::RangeRequest all_keys_;
  std::deque<Link> links_;
  etcd::LeaseRequest lease_;

  absl::Mutex mu_;
  size_t current_ ABSL_GUARDED_BY(mu_) = 0;
  const Connection* watched_ ABSL_GUARDED_BY(mu_) = nullptr;
  bool closed_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace

std::unique_ptr<Registry> MakeEtcdRegistry(const EtcdOptions& options) {
  return std::make_unique<Etcd>(options);
}

}  // namespace paramd
