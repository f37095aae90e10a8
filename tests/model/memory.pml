/* Memory in which a thread's stores become visible late and in any order, unless it fences.
 * Each word has one writer. Loads stay in order: the code's acquire loads see to that. */

#define NONE 255
byte visible[WORDS];
byte waiting[WORDS] = NONE;
byte writer[WORDS];

#define is_drained(thread, word) (waiting[word] == NONE || writer[word] != thread)

inline store(word, value) {
    atomic { waiting[word] == NONE -> waiting[word] = value; writer[word] = _pid }
}

inline fence() { ALL_DRAINED(_pid) }

inline release(word, value) { fence(); store(word, value) }

proctype drain(byte word) {
end:
    do
    :: atomic { waiting[word] != NONE -> visible[word] = waiting[word]; waiting[word] = NONE }
    od
}
