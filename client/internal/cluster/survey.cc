#include "client/internal/cluster/survey.h"

#include <algorithm>
#include <ranges>

#include "proto/base/environment.h"
#include "proto/base/executor.h"
#include "proto/net/network.h"
#include "proto/placement.h"

namespace paramd::internal {
namespace {

uint64_t MapVersion(const v1::ShardStatus& status) { return status.pool().map().version(); }

// One answer for each shard that `first` knows. Those of the standbys and spares follow.
std::vector<v1::ShardStatus> AskAround(const v1::ShardStatus& first,
                                       const v1::StatusRequest& request, Directory& directory) {
  const auto ask = [&](const std::string& address, absl::Duration patience) {
    v1::ShardStatus status;
    const absl::Status asked =
        directory.ChannelTo(address)->Call("Admin/GetStatus", request, Now() + patience, status);
    if (!asked.ok()) status.set_detail(asked.message());
    return status;
  };
  std::vector<Future<v1::ShardStatus>> asked;
  for (uint32_t shard = 0; const std::string& primary : first.shards()) {
    const bool known =
        first.has_pool() ? primary == first.pool().address() : shard == first.shard();
    asked.emplace_back([&, known] { return known ? first : ask(primary, kStatusTimeout); });
    ++shard;
  }
  std::vector<v1::Process> others(first.pool().spares().begin(), first.pool().spares().end());
  for (const v1::Seat& seat : first.pool().map().seats()) {
    if (seat.has_standby()) others.push_back(seat.standby());
  }
  for (const v1::Process& other : others)
    asked.emplace_back([&] { return ask(other.address(), kStatusTimeout / 2); });
  std::vector<v1::ShardStatus> answers(asked.size());
  std::ranges::transform(asked, answers.begin(), [](const auto& answer) { return answer.Get(); });
  return answers;
}

}  // namespace

std::vector<v1::ShardStatus> Survey(v1::ShardStatus first, const v1::StatusRequest& request,
                                    Directory& directory) {
  std::vector<v1::ShardStatus> statuses = AskAround(first, request, directory);
  const auto newest = std::ranges::max_element(statuses, {}, MapVersion);
  if (MapVersion(*newest) > MapVersion(first) &&
      newest->pool().map().cluster() == first.pool().map().cluster()) {
    first = *newest;
    statuses = AskAround(first, request, directory);
  }
  for (const v1::ShardStatus& other : statuses | std::views::drop(first.shards_size())) {
    const bool follows = other.state() == v1::ShardStatus::STANDBY &&
                         std::cmp_less(other.shard(), first.shards_size());
    statuses[follows ? other.shard() : kLeader].mutable_problems()->MergeFrom(other.problems());
  }
  statuses.resize(first.shards_size());
  for (uint32_t shard = 0; v1::ShardStatus& status : statuses) {
    status.set_shard(shard++);
    *status.mutable_shards() = first.shards();
    if (first.has_pool()) *status.mutable_pool() = first.pool();
  }
  return statuses;
}

}  // namespace paramd::internal
