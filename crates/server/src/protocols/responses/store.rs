//! Keeps responses and their output items in memory, for later requests with the same API key.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use budget::{Budget, MemoryPool, SetAside};
use lru::LruCache;

use crate::http::auth::Tenant;

/// The store may take one part in this many of the requests' memory.
const POOL_DIVISOR: usize = 8;
/// One conversation may take one part in this many of the store.
const CONVERSATION_DIVISOR: usize = 4;
/// An entry's id and its place in the index.
const ENTRY_BYTES: usize = 256;
/// A pointer to an item, and the header of its allocation.
const ITEM_BYTES: usize = 64;

/// An input or output item, as JSON.
pub type StoredItem = Arc<str>;

/// It holds its whole conversation, so that it outlives the responses that it continues.
pub struct StoredResponse {
    pub json: Arc<str>,
    pub input: Vec<StoredItem>,
    /// Each with its id.
    pub output: Vec<(String, StoredItem)>,
}

pub struct ResponseStore {
    capacity: usize,
    state: Mutex<StoreState>,
}

struct StoreState {
    tenants: HashMap<usize, TenantEntries>,
    /// As large as the entries, so that an empty store costs the requests nothing.
    memory: Option<SetAside>,
}

struct TenantEntries {
    entries: LruCache<String, Entry>,
    bytes: usize,
}

/// An item has an entry of its own, so that a client that refers to it keeps only that alive.
#[derive(Clone)]
enum Entry {
    Response(Arc<StoredResponse>),
    Item(StoredItem),
}

pub fn items_bytes<'a>(items: impl IntoIterator<Item = &'a StoredItem>) -> usize {
    items.into_iter().map(|item| ITEM_BYTES + item.len()).sum()
}

impl StoredResponse {
    pub fn conversation(&self) -> impl Iterator<Item = &StoredItem> {
        let output = self.output.iter().map(|(_, item)| item);
        self.input.iter().chain(output)
    }
}

impl Entry {
    /// An item that several entries share counts for each.
    fn bytes(&self) -> usize {
        let content = match self {
            Self::Response(response) => response.json.len() + items_bytes(response.conversation()),
            Self::Item(item) => item.len(),
        };
        ENTRY_BYTES + content
    }
}

impl TenantEntries {
    fn remove(&mut self, id: &str) {
        if let Some(entry) = self.entries.pop(id) {
            self.bytes -= entry.bytes();
        }
    }
}

impl StoreState {
    fn tenant(&mut self, tenant: Tenant) -> &mut TenantEntries {
        let empty = || TenantEntries {
            entries: LruCache::unbounded(),
            bytes: 0,
        };
        self.tenants.entry(tenant.0).or_insert_with(empty)
    }

    /// The key that holds the most loses its oldest entries, so no key can take another's share.
    fn fit(&mut self, capacity: usize) {
        let mut bytes: usize = self.tenants.values().map(|tenant| tenant.bytes).sum();
        while bytes > capacity
            && let Some(largest) = self.tenants.values_mut().max_by_key(|tenant| tenant.bytes)
            && let Some((_, oldest)) = largest.entries.pop_lru()
        {
            let freed = oldest.bytes();
            largest.bytes -= freed;
            bytes -= freed;
        }
        if let Some(memory) = &mut self.memory {
            memory.resize(bytes);
        }
    }
}

impl ResponseStore {
    pub fn new(pool: &Arc<MemoryPool>) -> Self {
        Self {
            capacity: pool.capacity() / POOL_DIVISOR,
            state: Mutex::new(StoreState {
                tenants: HashMap::new(),
                memory: Budget::new(pool).set_aside(0).ok().flatten(),
            }),
        }
    }

    pub fn max_conversation_bytes(&self) -> usize {
        self.capacity / CONVERSATION_DIVISOR
    }

    fn state(&self) -> MutexGuard<'_, StoreState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The id must be new.
    fn insert(&self, tenant: Tenant, id: String, entry: Entry) {
        let mut state = self.state();
        let own = state.tenant(tenant);
        own.bytes += entry.bytes();
        own.entries.put(id, entry);
        state.fit(self.capacity);
    }

    pub fn insert_response(&self, tenant: Tenant, id: String, response: StoredResponse) {
        self.insert(tenant, id, Entry::Response(response.into()));
    }

    pub fn insert_item(&self, tenant: Tenant, id: String, item: StoredItem) {
        self.insert(tenant, id, Entry::Item(item));
    }

    fn get(&self, tenant: Tenant, id: &str) -> Option<Entry> {
        self.state().tenant(tenant).entries.get(id).cloned()
    }

    pub fn response(&self, tenant: Tenant, id: &str) -> Option<Arc<StoredResponse>> {
        match self.get(tenant, id)? {
            Entry::Response(response) => Some(response),
            Entry::Item(_) => None,
        }
    }

    pub fn item(&self, tenant: Tenant, id: &str) -> Option<StoredItem> {
        match self.get(tenant, id)? {
            Entry::Item(item) => Some(item),
            Entry::Response(_) => None,
        }
    }

    /// Also removes its output items.
    pub fn remove_response(&self, tenant: Tenant, id: &str, response: &StoredResponse) {
        let mut state = self.state();
        let own = state.tenant(tenant);
        own.remove(id);
        for (item_id, _) in &response.output {
            own.remove(item_id);
        }
        state.fit(self.capacity);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POOL_BYTES: usize = 8 << 20;

    fn add(store: &ResponseStore, tenant: usize, id: impl ToString) {
        let item = "x".repeat(10_000).into();
        store.insert_item(Tenant(tenant), id.to_string(), item);
    }

    #[test]
    fn a_flood_stays_within_the_share_and_evicts_only_its_own_unused_entries() {
        let pool = MemoryPool::new(POOL_BYTES);
        let store = ResponseStore::new(&pool);
        add(&store, 0, "other key");
        add(&store, 1, "in use");
        for index in 0..1000 {
            add(&store, 1, index);
            assert!(store.item(Tenant(1), "in use").is_some());
        }
        assert!(store.item(Tenant(0), "other key").is_some());
        assert!(store.item(Tenant(1), "0").is_none());
        assert!(store.item(Tenant(1), "999").is_some());
        let taken = POOL_BYTES - pool.capacity();
        assert!((POOL_BYTES / 9..=POOL_BYTES / 8).contains(&taken));
    }

    #[test]
    fn removing_a_response_gives_its_memory_back() {
        let pool = MemoryPool::new(POOL_BYTES);
        let store = ResponseStore::new(&pool);
        let tenant = Tenant(0);
        let response = StoredResponse {
            json: "{}".into(),
            input: vec!["{}".into()],
            output: vec![("item".into(), "{}".into())],
        };
        add(&store, 0, "item");
        store.insert_response(tenant, "response".into(), response);
        assert!(pool.capacity() < POOL_BYTES);
        let response = store.response(tenant, "response").unwrap();
        store.remove_response(tenant, "response", &response);
        assert_eq!(pool.capacity(), POOL_BYTES);
    }
}
