#ifndef PARAMD_SERVER_SHARD_SHARD_CORE_H_
#define PARAMD_SERVER_SHARD_SHARD_CORE_H_

#include "proto/base/notification.h"
#include "proto/placement.h"
#include "server/checkpoint/archive.h"
#include "server/checkpoint/progress.h"
#include "server/checkpoint/recovery.h"
#include "server/checkpoint/saver.h"
#include "server/job/jobs.h"
#include "server/membership/pool.h"
#include "server/peers/peer_clients.h"
#include "server/runtime/options.h"
#include "server/runtime/runtime.h"
#include "server/runtime/turns.h"
#include "server/shard/catalog_reconciler.h"
#include "server/shard/ledger_copy.h"
#include "server/shard/part_fetcher.h"
#include "server/shard/shard_life.h"
#include "server/shard/shard_slots.h"
#include "server/shard/standby_link.h"
#include "server/store/owned_slots.h"

namespace paramd {

// What the parts of one copy of a shard share.
struct ShardCore {
  // `pool` is null with --peers. The other arguments must outlive the shard.
  ShardCore(const NodeOptions& options, Runtime& runtime, PeerClients& peers, const Pool* pool,
            ShardLife::Phase first)
      : options(options), runtime(runtime), peers(peers), pool(pool), life(first) {}

  Saver::Extent Extent(const SlotSet& of) const { return slots.Extent(of, ledger.version()); }

  const NodeOptions& options;
  Runtime& runtime;
  PeerClients& peers;
  const Pool* const pool;

  ShardLife life;
  // Each step of the leader's takes a turn, however long it lasts. Trainers' calls take none.
  Turns turns;
  Progress progress;
  // Wakes the team monitor.
  Wakeup team_news;
  StandbyLink standby;
  LedgerCopy ledger{runtime.data, options};

  OwnedSlots owned_slots{SlotSet()};
  Jobs jobs{{&runtime.memory, &owned_slots, options.shard == kLeader, options.remembered_trainers,
             options.cut, [this] { team_news.Wake(); }}};

  const Archive archive{runtime.data, runtime.backup, owned_slots, progress};
  const Recovery recovery{archive, options.shard, owned_slots, runtime.memory, progress};
  Saver saver{options, archive, progress};
  PartFetcher part_fetcher{options, archive, ledger, peers, pool};
  // It needs a turn for the ledger.
  CatalogReconciler reconciler{options, jobs, runtime.memory, recovery, owned_slots};
  ShardSlots slots{options.shard, peers.map()->placement(), owned_slots, jobs, reconciler, standby};
};

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_SHARD_CORE_H_
