// An address space: moves bytes, checks bounds, alignment and initialization, and remembers who touched each byte.
// A "stamp" is a number that stands for an access. Whether two stamps are ordered is decided in races.py.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { READ = 0, WRITE = 1, STRONG = 2, BY_LANES = 4, MAY_BE_UNDEFINED = 8, RELEASE = 16, UNCOUNTED = 32 };
enum { OUT_OF_BOUNDS = -1, MISALIGNED = -2, UNDEFINED = -3, READ_ONLY = -4, NO_MEMORY = -5 };
enum { PAGE = 256, RECENT = 64, BANKS = 32, SECTOR = 32 };

typedef struct {
    uint64_t start, end;
    uint8_t *host;
    uint8_t *defined;  // One flag per byte, or NULL where every byte is defined.
    uint64_t writable;
} Region;

typedef struct {
    uint32_t write, strong_write;  // Stamps; 0 is none.
    uint32_t readers;              // The head of a list of those who read since the write. Lists share their tails.
    uint32_t site : 31;            // The store instruction that made the write.
    uint32_t repeated : 1;         // That instruction has stored the same value again.
} Cell;

typedef struct Page {
    uint64_t number;
    struct Page *next;
    Cell cells[PAGE];
} Page;

typedef struct {
    uint32_t stamp, next;
} Reader;

typedef struct {
    // memory.py reads the fields down to `met`.
    uint64_t fault_address, bytes_read, bytes_written, sectors, bank_conflicts;
    uint32_t *met;  // The earlier stamps that the last transfer conflicts with.
    uint64_t met_count, met_capacity;
    Region *regions;
    uint64_t region_count;
    Page **buckets;  // Cells exist only for pages that were touched, so a sparse span costs nothing.
    uint64_t bucket_count, page_count;
    Reader *readers;
    uint64_t reader_count, reader_capacity;
    int exhausted;
} Space;

typedef struct {
    Space *space;
    int kind;
    uint32_t stamp, site;
    Region *region;  // The last one used, like `page`: the next bytes are likely to lie in them too.
    Page *page;
    Cell before, after;  // The last visit. Neighbouring bytes tend to have one history.
    int same_value, has_visited;
    uint32_t recently_met[RECENT];
    struct {
        uint32_t tail, head;
    } recently_extended[RECENT];
} Transfer;

Space *space_create(void) { return calloc(1, sizeof(Space)); }

void space_forget(Space *space) {
    for (uint64_t bucket = 0; bucket < space->bucket_count; bucket++)
        for (Page *page; (page = space->buckets[bucket]); free(page)) space->buckets[bucket] = page->next;
    space->page_count = space->reader_count = 0;
}

void space_destroy(Space *space) {
    space_forget(space);
    free(space->buckets), free(space->readers), free(space->met), free(space);
}

// The regions are sorted and disjoint, and stay the caller's.
void space_map(Space *space, Region *regions, uint64_t count) {
    space->regions = regions;
    space->region_count = count;
}

static Region *find_region(Space *space, uint64_t address) {
    for (uint64_t low = 0, high = space->region_count; low < high;) {
        uint64_t middle = (low + high) / 2;
        Region *region = &space->regions[middle];
        if (address < region->start) high = middle;
        else if (address >= region->end) low = middle + 1;
        else return region;
    }
    return NULL;
}

static Page **bucket_of(Space *space, uint64_t number) {
    return &space->buckets[(number * 0x9E3779B97F4A7C15u >> 32) & (space->bucket_count - 1)];
}

static int grow_buckets(Space *space) {
    uint64_t old_count = space->bucket_count, count = old_count ? 4 * old_count : 64;
    Page **old = space->buckets, **buckets = calloc(count, sizeof(Page *));
    if (!buckets) return 0;
    space->buckets = buckets, space->bucket_count = count;
    for (uint64_t bucket = 0; bucket < old_count; bucket++)
        for (Page *page; (page = old[bucket]);) {
            old[bucket] = page->next;
            page->next = *bucket_of(space, page->number);
            *bucket_of(space, page->number) = page;
        }
    free(old);
    return 1;
}

// The link that holds the page, or would hold it.
static Page **find_page(Space *space, uint64_t number) {
    Page **link = bucket_of(space, number);
    while (*link && (*link)->number != number) link = &(*link)->next;
    return link;
}

static void *with_room(Space *space, void *items, uint64_t count, uint64_t *capacity, size_t size) {
    if (count < *capacity) return items;
    void *grown = realloc(items, (2 * count + 64) * size);
    if (grown) *capacity = 2 * count + 64;
    else space->exhausted = 1;
    return grown ? grown : items;
}

static void meet(Transfer *transfer, uint32_t stamp) {
    Space *space = transfer->space;
    if (!stamp || transfer->recently_met[stamp % RECENT] == stamp) return;
    transfer->recently_met[stamp % RECENT] = stamp;
    space->met = with_room(space, space->met, space->met_count, &space->met_capacity, sizeof(uint32_t));
    if (!space->exhausted) space->met[space->met_count++] = stamp;
}

static uint32_t add_reader(Transfer *transfer, uint32_t stamp, uint32_t tail) {
    Space *space = transfer->space;
    if (tail && space->readers[tail].stamp == stamp) return tail;
    uint32_t slot = tail % RECENT, head = transfer->recently_extended[slot].head;
    if (head && transfer->recently_extended[slot].tail == tail && space->readers[head].stamp == stamp) return head;
    head = space->reader_count + 1;
    space->readers = with_room(space, space->readers, head, &space->reader_capacity, sizeof(Reader));
    if (space->exhausted) return tail;
    space->readers[space->reader_count = head] = (Reader){stamp, tail};
    transfer->recently_extended[slot].tail = tail;
    return transfer->recently_extended[slot].head = head;
}

static Cell visit(Transfer *transfer, Cell cell, int repeats) {
    if (repeats) {
        // Threads that store one value from one instruction cannot disagree, so either store may serve a reader.
        // Both must still precede the next different write, as readers must.
        cell.readers = add_reader(transfer, transfer->stamp, cell.readers);
        cell.repeated = 1;
        return cell;
    }
    if (transfer->kind & WRITE || !cell.repeated) meet(transfer, cell.write);
    if (!(transfer->kind & STRONG)) meet(transfer, cell.strong_write);
    if (!(transfer->kind & WRITE)) {
        cell.readers = add_reader(transfer, transfer->stamp, cell.readers);
        return cell;
    }
    for (uint32_t reader = cell.readers; reader; reader = transfer->space->readers[reader].next)
        meet(transfer, transfer->space->readers[reader].stamp);
    if (!(transfer->kind & STRONG)) return (Cell){.write = transfer->stamp, .site = transfer->site};
    cell.strong_write = transfer->stamp;
    cell.site = 0;
    return cell;
}

// NULL if there is no memory for it, or if it is only to be released.
static Page *page_at(Transfer *transfer, uint64_t number) {
    Space *space = transfer->space;
    if (transfer->page && transfer->page->number == number) return transfer->page;
    if (space->page_count >= space->bucket_count && !grow_buckets(space)) space->exhausted = 1;
    if (space->exhausted) return NULL;
    Page **link = find_page(space, number);
    if (!*link && !(transfer->kind & RELEASE)) {
        if ((*link = calloc(1, sizeof(Page)))) (*link)->number = number, space->page_count++;
        else space->exhausted = 1;
    }
    return transfer->page = *link;
}

// Stamps bytes that lie within one page.
static void stamp_bytes(Transfer *transfer, uint64_t address, uint64_t size, const uint8_t *old, const uint8_t *new) {
    Page *page = page_at(transfer, address / PAGE);
    if (!page) return;
    Cell *cells = &page->cells[address % PAGE], before = transfer->before, after = transfer->after;
    int same_value = transfer->site && !memcmp(old, new, size);
    int is_known = transfer->has_visited && transfer->same_value == same_value;
    for (uint64_t i = 0; i < size; i++) {
        if (!is_known || memcmp(&cells[i], &before, sizeof(Cell))) {
            before = cells[i], is_known = 1;
            after = visit(transfer, before, same_value && before.site == transfer->site);
        }
        cells[i] = after;
    }
    transfer->before = before, transfer->after = after, transfer->same_value = same_value, transfer->has_visited = 1;
    if (transfer->kind & RELEASE && size == PAGE) {
        *find_page(transfer->space, page->number) = page->next;
        transfer->space->page_count--, transfer->page = NULL, free(page);
    }
}

static int move_bytes(Transfer *transfer, uint64_t address, uint64_t size, uint8_t *data) {
    int writes = transfer->kind & WRITE;
    for (uint64_t step; size; address += step, data += step, size -= step) {
        transfer->space->fault_address = address;
        Region *region = transfer->region;
        if (!region || address < region->start || address >= region->end)
            region = transfer->region = find_region(transfer->space, address);
        if (!region) return OUT_OF_BOUNDS;
        if (writes && !region->writable) return READ_ONLY;
        step = PAGE - address % PAGE;
        if (step > size) step = size;
        if (step > region->end - address) step = region->end - address;
        uint8_t *host = region->host + (address - region->start);
        uint8_t *defined = region->defined ? region->defined + (address - region->start) : NULL;
        if (transfer->stamp && region->writable) stamp_bytes(transfer, address, step, host, data);
        if (transfer->kind & RELEASE) continue;
        if (writes && defined) memset(defined, 1, step);
        memcpy(writes ? host : data, writes ? data : host, step);
        if (writes || !defined || !memchr(defined, 0, step)) continue;
        if (!(transfer->kind & MAY_BE_UNDEFINED)) return UNDEFINED;
        for (uint64_t i = 0; i < step; i++)
            if (!defined[i]) data[i] = 0xFF;  // NaN in every floating-point type.
    }
    return 0;
}

// Shared memory serves 128 bytes of a warp's request per pass, and one word per bank.
static uint64_t count_bank_conflicts(const uint64_t *addresses, const uint64_t *sizes, uint64_t count, uint64_t width) {
    uint64_t unit = width < 4 ? 4 : width, group = 4 * BANKS / unit, conflicts = 0;
    for (uint64_t first = 0; first < count; first += group) {
        uint8_t requests[BANKS] = {0}, passes = 1;
        for (uint64_t i = first; i < first + group && i < count; i++) {
            int fresh = sizes[i] != 0;
            for (uint64_t j = first; fresh && j < i; j++) fresh = !sizes[j] || (addresses[j] ^ addresses[i]) >= unit;
            if (fresh && ++requests[addresses[i] % (4 * BANKS) / 4] > passes) passes++;
        }
        conflicts += passes - 1;
    }
    return conflicts;
}

static uint64_t count_sectors(const uint64_t *addresses, const uint64_t *sizes, uint64_t count, int by_lanes) {
    uint64_t sectors = 0;
    for (uint64_t i = 0; i < count; i++) {
        int fresh = sizes[i] != 0;
        for (uint64_t j = 0; by_lanes && fresh && j < i; j++)
            fresh = !sizes[j] || (addresses[j] ^ addresses[i]) >= SECTOR;
        if (fresh) sectors += (addresses[i] + sizes[i] - 1) / SECTOR - addresses[i] / SECTOR + 1;
    }
    return sectors;
}

// Moves sizes[i] bytes between addresses[i] and data + i * width. Returns how many stamps it met, or an error.
int64_t space_transfer(Space *space, int kind, const uint64_t *addresses, const uint64_t *sizes, uint8_t *data,
                       uint64_t count, uint64_t width, uint64_t alignment, uint32_t stamp, uint32_t site) {
    Transfer transfer = {.space = space, .kind = kind, .stamp = stamp, .site = site};
    space->met_count = 0;
    for (uint64_t i = 0; i < count; i++) {
        if (!sizes[i]) continue;
        space->fault_address = addresses[i];
        if (addresses[i] & (alignment - 1)) return MISALIGNED;
        int error = move_bytes(&transfer, addresses[i], sizes[i], data + i * width);
        if (error) return error;
        if (!(kind & UNCOUNTED)) *(kind & WRITE ? &space->bytes_written : &space->bytes_read) += sizes[i];
    }
    if (!(kind & UNCOUNTED)) space->sectors += count_sectors(addresses, sizes, count, kind & BY_LANES);
    if (kind & BY_LANES) space->bank_conflicts += count_bank_conflicts(addresses, sizes, count, width);
    return space->exhausted ? NO_MEMORY : (int64_t)space->met_count;
}
